// The two executors round differently, and ranks choose between them by their own shapes. Work that
// every rank repeats on the result of a collective, as DDP's update of the weights, must still give
// each the same bits. So such work is always compiled, unless its primitive is exact.
#pragma once

#include "ir/computation.h"

namespace torch_pjrt::runtime {

struct Replication {
  // For each input, whether it is replicated. The rest follows from this.
  std::vector<bool> inputs;
  std::vector<bool> outputs;
  // For each node.
  std::vector<bool> must_compile;
};

// A collective's results are replicated, and so is what is computed from replicated values alone.
// An elementwise op may also mix in inputs and constants, such as a weight or an optimizer's state.
// Any other op that mixes, as a layer does with a batch, gives a value of this rank's own.
Replication find_replication(const ir::Computation& computation, std::vector<bool> inputs);

}  // namespace torch_pjrt::runtime
