#include "runtime/program_cache.h"

#include <algorithm>

#include "base/metrics.h"
#include "base/process.h"
#include "pjrt/host_memory.h"

namespace torch_pjrt::runtime {

void ProgramCache::evict_oldest() {
  entries_.erase(std::ranges::min_element(entries_, {},
                                          [](const auto& entry) { return entry.second.last_use; }));
}

// The CPU plugin maps three regions of memory for each of a program's kernels, and crashes when
// Linux allows the process no more. That can take as few as thirty large programs.
void ProgramCache::make_room_for_code(const trace::Cut& cut) {
  constexpr int64_t kMostPerOp = 64;
  const auto count_spare = [] {
    const auto [used, limit] = count_mappings();
    return limit * 2 / 3 - used;
  };
  if (spare_mappings_ <= 0) {
    while ((spare_mappings_ = count_spare()) <= 0 && !entries_.empty()) {
      for (size_t count = entries_.size() / 8 + 1; count > 0; --count) evict_oldest();
    }
  }
  for (const ir::Node& node : cut.graph.nodes)
    spare_mappings_ -= kMostPerOp * node.primitive->length;
}

Program& ProgramCache::program_for(const trace::Cut& cut) {
  static Counter& hits = counter("CachedCompile");
  static Counter& misses = counter("UncachedCompile");
  CacheKey key = cut.key();
  const auto found = entries_.find(key);
  const compile::ScalarPlan* earlier =
      found == entries_.end() ? nullptr : &found->second.program.plan();
  if (earlier != nullptr && earlier->fits(cut.graph.scalars)) {
    ++hits;
    found->second.last_use = ++uses_;
    return found->second.program;
  }
  compile::ScalarPlan plan(cut.graph.scalars, earlier);
  make_room_for_code(cut);
  Entry entry{Program(executables_, cut, std::move(plan), made_ + 1), ++uses_};
  ++made_;
  pjrt::trim_heap();
  ++(entry.program.is_from_disk() ? hits : misses);
  if (entries_.size() >= capacity_) evict_oldest();
  return entries_.insert_or_assign(std::move(key), std::move(entry)).first->second.program;
}

}  // namespace torch_pjrt::runtime
