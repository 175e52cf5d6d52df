// What the user has said about where programs may end. It may be said before the runtime starts.
#pragma once

#include <atomic>
#include <cstdint>

#include "graph/graph.h"

namespace torch_pjrt::graph {

// Whether each op is a program of its own, in the whole process.
inline std::atomic<bool> is_eager = false;

// Regions belong to a rank, and nest. Each sums up the graphs that were recorded in it.
void begin_region(bool must_stay_whole);
uint64_t end_region();
bool must_stay_whole();
void add_to_regions(const Graph& graph);

}  // namespace torch_pjrt::graph
