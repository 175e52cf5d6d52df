#include "debug/history.h"

#include <algorithm>
#include <set>
#include <utility>

namespace torch_pjrt::debug {
namespace {

constexpr size_t kMostPrograms = 128;
constexpr size_t kMostFamilies = 4096;

// It ignores order and number, so that a loop of varying length stays in one family.
uint64_t family_of(const ir::Computation& computation) {
  std::set<uint64_t> kinds;
  for (const ir::Node& node : computation.graph.nodes) {
    uint64_t kind = std::hash<std::string>()(node.primitive->name);
    for (const auto* arrays : {&node.primitive->operands, &node.primitive->results}) {
      if (!arrays->empty()) kind = scramble(kind) + static_cast<uint64_t>(arrays->front().dtype);
    }
    kinds.insert(kind);
  }
  return CacheKeyHash()(CacheKey(kinds.begin(), kinds.end()));
}

}  // namespace

std::optional<History::Nearest> History::nearest_to(const ir::Computation& computation) const {
  std::optional<Nearest> nearest;
  uint64_t last_run = 0;
  for (const auto& [number, entry] : entries_) {
    Difference difference = first_difference(*entry.computation, computation);
    if (nearest && std::tie(difference.likeness, entry.last_run) <
                       std::tie(nearest->difference.likeness, last_run)) {
      continue;
    }
    nearest = {number, std::move(difference)};
    last_run = entry.last_run;
  }
  return nearest;
}

int64_t History::count_compilation(const ir::Computation& computation) {
  if (compilations_in_a_row_.size() >= kMostFamilies) compilations_in_a_row_.clear();
  return ++compilations_in_a_row_[family_of(computation)];
}

void History::add(int64_t number, std::shared_ptr<const ir::Computation> computation) {
  if (entries_.size() >= kMostPrograms) {
    entries_.erase(std::ranges::min_element(
        entries_, {}, [](const auto& entry) { return entry.second.last_run; }));
  }
  const uint64_t family = family_of(*computation);
  entries_.emplace(number, Entry{std::move(computation), family, ++runs_});
}

bool History::note_reuse(int64_t number) {
  const auto found = entries_.find(number);
  if (found == entries_.end()) return false;
  found->second.last_run = ++runs_;
  compilations_in_a_row_.erase(found->second.family);
  return true;
}

}  // namespace torch_pjrt::debug
