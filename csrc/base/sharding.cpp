#include "base/sharding.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "base/text.h"

namespace torch_pjrt {
namespace {

int64_t tiles_in(const Sharding::Split& split) {
  return split.empty() ? 1 : std::ranges::max(split) + 1;
}

// The devices that hold each tile, by the tile's coordinates.
std::map<Dims, Dims> holders_of(const std::vector<Sharding::Split>& splits) {
  std::map<Dims, Dims> holders;
  const auto devices = std::ssize(*std::ranges::max_element(splits, {}, &Dims::size));
  for (int64_t device = 0; device < devices; ++device) {
    Dims tile;
    for (const Sharding::Split& split : splits) tile.push_back(split.empty() ? 0 : split[device]);
    holders[tile].push_back(device);
  }
  return holders;
}

// Calls `copy` with the offsets in the whole and in the shard, and the bytes, of each run.
template <typename Copy>
void for_each_run(const Sharding& sharding, const Type& type, int64_t device, Copy copy) {
  const Dims shard = sharding.shard_dims(type.dims);
  int64_t last = type.rank() - 1;
  int64_t inner = size_of(type.dtype);
  for (; last >= 0 && sharding.tiles(last) == 1; --last) inner *= type.dims[last];
  if (last < 0) return copy(0, 0, inner);
  const auto walk = [&](const auto& self, int64_t axis, int64_t in_whole,
                        int64_t in_shard) -> void {
    const int64_t start =
        sharding.tiles(axis) == 1 ? 0 : sharding.split(axis)[device] * shard[axis];
    const int64_t count = std::min(shard[axis], type.dims[axis] - start);
    in_whole = in_whole * type.dims[axis] + start;
    in_shard *= shard[axis];
    if (axis == last && count > 0) copy(in_whole * inner, in_shard * inner, count * inner);
    for (int64_t i = 0; axis < last && i < count; ++i)
      self(self, axis + 1, in_whole + i, in_shard + i);
  };
  walk(walk, 0, 0, 0);
}

}  // namespace

Sharding::Sharding(std::vector<Split> splits) : splits_(std::move(splits)) {
  for (Split& split : splits_) {
    if (tiles_in(split) == 1) split.clear();
  }
  if (std::ranges::all_of(splits_, &Split::empty)) splits_.clear();
}

Sharding Sharding::manual() {
  Sharding sharding;
  sharding.is_manual_ = true;
  return sharding;
}

Sharding Sharding::from_grid(const Dims& tiles, const Dims& devices, int64_t rank) {
  std::vector<Split> splits(rank, Split(devices.size()));
  int64_t stride = std::ssize(devices);
  for (int64_t axis = 0; axis < rank; ++axis) {
    stride /= tiles.at(axis);
    for (int64_t i = 0; i < std::ssize(devices); ++i)
      splits[axis].at(devices[i]) = i / stride % tiles[axis];
  }
  return Sharding(std::move(splits));
}

const Sharding::Split& Sharding::split(int64_t axis) const {
  static const Split& whole = *new Split();
  return is_tiled() ? splits_.at(axis) : whole;
}

int64_t Sharding::tiles(int64_t axis) const { return tiles_in(split(axis)); }

bool Sharding::is_valid() const {
  if (!is_tiled()) return true;
  const std::map<Dims, Dims> holders = holders_of(splits_);
  int64_t count = 1;
  for (const Split& split : splits_) count *= tiles_in(split);
  return std::ssize(holders) == count && std::ranges::all_of(holders, [&](const auto& each) {
           return each.second.size() == holders.begin()->second.size();
         });
}

bool Sharding::divides(const Dims& dims) const {
  return std::ranges::all_of(range(0, std::ssize(dims)),
                             [&](int64_t axis) { return dims[axis] % tiles(axis) == 0; });
}

Dims Sharding::shard_dims(Dims dims) const {
  for (int64_t axis = 0; axis < std::ssize(splits_); ++axis)
    dims.at(axis) = (dims.at(axis) + tiles(axis) - 1) / tiles(axis);
  return dims;
}

Sharding Sharding::transposed(const Dims& permutation) const {
  if (!is_tiled()) return *this;
  std::vector<Split> splits;
  for (int64_t axis : permutation) splits.push_back(splits_.at(axis));
  return Sharding(std::move(splits));
}

std::optional<Sharding> Sharding::reshaped(const Dims& from, const Dims& to) const {
  if (!is_tiled() || from == to) return *this;
  std::vector<Split> splits(to.size());
  // Both count the elements of the axes before the present one.
  int64_t before_from = 1;
  int64_t before_to = 1;
  size_t target = 0;
  for (int64_t axis = 0; axis < std::ssize(from); before_from *= from[axis++]) {
    int64_t position = before_from;
    for (int64_t left = tiles(axis); left > 1;) {
      const auto is_passed = [&] { return before_to * to[target] <= position; };
      while (target < to.size() && is_passed()) before_to *= to[target++];
      if (target == to.size() || before_to * tiles_in(splits[target]) != position)
        return std::nullopt;
      const int64_t room = before_to * to[target] / position;
      const bool is_same_axis =
          position == before_to && position == before_from && to[target] == from[axis];
      const int64_t taken = is_same_axis ? left : std::min(left, room);
      if (!is_same_axis &&
          (from[axis] % tiles(axis) != 0 || room % taken != 0 || left % taken != 0))
        return std::nullopt;
      left /= taken;
      splits[target].resize(splits_[axis].size());
      for (size_t device = 0; device < splits_[axis].size(); ++device)
        splits[target][device] =
            splits[target][device] * taken + splits_[axis][device] / left % taken;
      position *= taken;
    }
  }
  return Sharding(std::move(splits));
}

void Sharding::copy_to_shard(const Type& type, int64_t device, const std::byte* whole,
                             std::byte* shard) const {
  for_each_run(*this, type, device, [&](int64_t in_whole, int64_t in_shard, int64_t bytes) {
    std::memcpy(shard + in_shard, whole + in_whole, bytes);
  });
}

void Sharding::copy_from_shard(const Type& type, int64_t device, const std::byte* shard,
                               std::byte* whole) const {
  for_each_run(*this, type, device, [&](int64_t in_whole, int64_t in_shard, int64_t bytes) {
    std::memcpy(whole + in_whole, shard + in_shard, bytes);
  });
}

std::string Sharding::text() const {
  if (!is_tiled()) return is_manual_ ? "{manual}" : "{replicated}";
  Dims grid;
  for (const Split& split : splits_) grid.push_back(tiles_in(split));
  Dims devices;
  for (const auto& [tile, holders] : holders_of(splits_)) devices = joined(devices, holders);
  const int64_t replicas = std::ssize(devices) / product(grid);
  if (replicas > 1) grid.push_back(replicas);
  const auto listed = [](const Dims& numbers) {
    return join(numbers, ",", [](int64_t n) { return std::to_string(n); });
  };
  return str_cat("{devices=[", listed(grid), ']', listed(devices),
                 replicas > 1 ? " last_tile_dim_replicate}" : "}");
}

void Sharding::append_to(CacheKey& key) const {
  key.push_back(is_manual_ ? -1 : std::ssize(splits_));
  for (const Split& split : splits_) append_list(key, split);
}

}  // namespace torch_pjrt
