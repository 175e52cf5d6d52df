#include "trace/modes.h"

#include <algorithm>
#include <mutex>
#include <stdexcept>

namespace torch_pjrt::trace {
namespace {

std::atomic<bool> is_process_eager = false;
std::mutex regions_mutex;
thread_local bool may_cut_anywhere = false;

}  // namespace

bool is_eager(const UserThread& thread) {
  return thread.is_eager_inside.load().value_or(is_process_eager);
}

void set_eager(bool eager) {
  if (is_in_region()) {
    UserThread::current()->is_eager_inside = eager;
  } else {
    is_process_eager = eager;
  }
}

void begin_region(bool must_stay_whole) {
  UserThread& thread = *UserThread::current();
  std::scoped_lock lock(regions_mutex);
  thread.regions.push_back({must_stay_whole, thread.is_eager_inside.exchange(false)});
}

uint64_t end_region() {
  UserThread& thread = *UserThread::current();
  std::scoped_lock lock(regions_mutex);
  if (thread.regions.empty()) throw std::logic_error("no region has begun in this thread");
  const UserThread::Region region = thread.regions.back();
  thread.regions.pop_back();
  thread.is_eager_inside = region.is_eager_outside;
  return region.fingerprint;
}

bool is_in_region() { return UserThread::current()->is_eager_inside.load().has_value(); }

void set_may_cut_anywhere(bool may_cut) { may_cut_anywhere = may_cut; }

bool must_stay_whole() {
  if (may_cut_anywhere) return false;
  const UserThread& thread = *UserThread::current();
  std::scoped_lock lock(regions_mutex);
  return std::ranges::any_of(thread.regions, &UserThread::Region::must_stay_whole);
}

void add_to_regions(UserThread& thread, const ir::Graph& graph) {
  std::scoped_lock lock(regions_mutex);
  if (thread.regions.empty()) return;
  CacheKey structure;
  for (const ir::Node& node : graph.nodes)
    structure.push_back(static_cast<int64_t>(node.primitive->fingerprint));
  append_list(structure, graph.operands);
  for (UserThread::Region& region : thread.regions) {
    region.fingerprint = scramble(region.fingerprint + CacheKeyHash()(structure));
  }
}

}  // namespace torch_pjrt::trace
