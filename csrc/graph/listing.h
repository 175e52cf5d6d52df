// A cut written out op by op, in the order in which it is best divided into stages.
#pragma once

#include "graph/cut.h"
#include "graph/scalar_plan.h"

namespace torch_pjrt::graph {

struct Listing {
  // Its inputs are the cut's. A scalar that `moves` holds the number of its run-time input.
  Graph graph;
  // One for each of the cut's, and no two the same.
  std::vector<Ref> outputs;
};

// As far as the sizes tell, so it must decide nothing but speed.
bool is_elementwise(const Template& pattern);

// Opens the captured graphs, lets reads pass through mere copies, and gathers the elementwise ops
// on one tensor, which an optimizer spreads over several passes.
Listing list_ops(const Cut& cut, const ScalarPlan& plan);

}  // namespace torch_pjrt::graph
