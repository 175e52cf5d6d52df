// Where the interpreter has each value made. A donated buffer goes to whatever first makes its
// bytes, so that a gradient is written straight into its bucket, and is scaled and summed there.
#pragma once

#include "runtime/lifetimes.h"

namespace torch_pjrt::runtime {

struct Destination {
  // The input whose buffer it is meant to get.
  ir::Ref donor = ir::kNoRef;
  // Or else the result of the join for which alone it is made, and its offset there in bytes.
  ir::Ref joined = ir::kNoRef;
  int64_t place = 0;
};

// One for each result. Nothing is planned through the `compiled` nodes, which are in order.
std::vector<Destination> plan_destinations(const ir::Computation& computation,
                                           const Lifetimes& lifetimes,
                                           std::span<const NodeRange> compiled);

}  // namespace torch_pjrt::runtime
