// Chooses where a long listing is divided, so that repeated layers become equal stages.
#pragma once

#include "graph/listing.h"

namespace torch_pjrt::graph {

// The position after the last node of each stage, in order. A stage has about `longest` nodes at
// most, unless dividing it could deadlock its collectives. A node that runs alone is a stage. A
// short cut is also divided at `wanted`, unless that is zero.
std::vector<size_t> choose_boundaries(const Listing& listing, size_t longest, size_t wanted);

}  // namespace torch_pjrt::graph
