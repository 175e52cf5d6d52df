// What the user has said about where programs may end. It may be said before the runtime starts.
#pragma once

#include <cstdint>

#include "ir/graph.h"
#include "trace/user_thread.h"

namespace torch_pjrt::trace {

// Whether each op is a program of its own. The mode is the process's, but a region starts without
// it, and a change inside a region ends with that.
bool is_eager(const UserThread& thread = *UserThread::current());
void set_eager(bool eager);

// Regions belong to a thread, and nest. Each sums up the graphs that were recorded in it.
void begin_region(bool must_stay_whole);
uint64_t end_region();
bool is_in_region();
bool must_stay_whole();
// While this is on, the calling thread may end a program in any region.
void set_may_cut_anywhere(bool may_cut);
void add_to_regions(UserThread& thread, const ir::Graph& graph);

}  // namespace torch_pjrt::trace
