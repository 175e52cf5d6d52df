// How an array is divided among a process's devices. Each axis is cut into tiles of equal size, of
// which the last may be short or empty, and each device holds one tile of every axis.
#pragma once

#include <optional>
#include <string>

#include "base/cache_key.h"
#include "base/type.h"

namespace torch_pjrt {

class Sharding {
 public:
  // For each device, its tile of one axis. It is empty for an axis that is whole.
  using Split = Dims;

  // Every device has the whole array.
  Sharding() = default;
  explicit Sharding(std::vector<Split> splits);
  // Each device has an array of its own, and there is no whole.
  static Sharding manual();
  // As XLA has it: the devices, row-major in a grid of tiles. Axes from `rank` on hold replicas.
  static Sharding from_grid(const Dims& tiles, const Dims& devices, int64_t rank);

  bool operator==(const Sharding&) const = default;
  bool is_manual() const { return is_manual_; }
  bool is_tiled() const { return !splits_.empty(); }
  bool is_replicated() const { return !is_tiled() && !is_manual_; }
  const Split& split(int64_t axis) const;
  int64_t tiles(int64_t axis) const;
  // Whether every combination of tiles is held by as many devices.
  bool is_valid() const;
  bool divides(const Dims& dims) const;

  Dims shard_dims(Dims dims) const;
  Type shard_type(const Type& type) const { return {type.dtype, shard_dims(type.dims)}; }
  Sharding transposed(const Dims& permutation) const;
  // The same division of the same bytes, if the new shape can express it.
  std::optional<Sharding> reshaped(const Dims& from, const Dims& to) const;

  // Between a row-major whole and one device's shard, whose padding is left alone.
  void copy_to_shard(const Type& type, int64_t device, const std::byte* whole,
                     std::byte* shard) const;
  void copy_from_shard(const Type& type, int64_t device, const std::byte* shard,
                       std::byte* whole) const;

  // In XLA's spelling, such as "{devices=[2,1]0,1}".
  std::string text() const;
  void append_to(CacheKey& key) const;

 private:
  // One for each axis, or none if all are whole.
  std::vector<Split> splits_;
  bool is_manual_ = false;
};

struct ShardedShape {
  Dims dims;
  Sharding sharding;
};

}  // namespace torch_pjrt
