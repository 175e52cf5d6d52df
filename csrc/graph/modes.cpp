#include "graph/modes.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <stdexcept>

#include "base/devices.h"
#include "base/process.h"

namespace torch_pjrt::graph {
namespace {

struct Region {
  bool must_stay_whole;
  uint64_t fingerprint = 0;
};

std::mutex mutex;
std::vector<Region>& regions() {
  return immortal<std::map<int, std::vector<Region>>>()[rank_in_process()];
}

}  // namespace

void begin_region(bool must_stay_whole) {
  std::scoped_lock lock(mutex);
  regions().push_back({must_stay_whole});
}

uint64_t end_region() {
  std::scoped_lock lock(mutex);
  if (regions().empty()) throw std::logic_error("no region has begun");
  const uint64_t fingerprint = regions().back().fingerprint;
  regions().pop_back();
  return fingerprint;
}

bool must_stay_whole() {
  std::scoped_lock lock(mutex);
  return std::ranges::any_of(regions(), &Region::must_stay_whole);
}

void add_to_regions(const Graph& graph) {
  std::scoped_lock lock(mutex);
  if (regions().empty()) return;
  Words structure;
  for (const Node& node : graph.nodes) structure.push_back(node.pattern->id);
  append_list(structure, graph.operands);
  for (Region& region : regions()) {
    region.fingerprint = scramble(region.fingerprint + HashWords()(structure));
  }
}

}  // namespace torch_pjrt::graph
