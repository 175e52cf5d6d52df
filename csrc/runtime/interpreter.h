// The interpreter runs a computation node by node, by each primitive's evaluation, on the device's
// own buffers. It frees a value after its last reader, which may overwrite it instead. Stretches
// that are hot, and nodes that decline, it hands to XLA.
#pragma once

#include "runtime/lifetimes.h"
#include "runtime/stage_cache.h"

namespace torch_pjrt::runtime {

// What the interpreter needs from the library that evaluates ops.
struct InterpreterHooks {
  // Prepares the calling thread to evaluate nodes without effects, for as long as the result lives.
  std::function<std::shared_ptr<void>()> enter;
  // Frees what evaluations have set up for the calling thread, which is idle.
  std::function<void()> rest;
  // Says how XLA's results differ from those of an evaluation, unless only by rounding.
  std::function<std::optional<std::string>(const ir::Evaluation&, std::span<std::byte* const>)>
      compare;
};

struct Interpretation {
  // In order, and without effects.
  std::vector<NodeRange> compiled;
  // Whether the compiled nodes are evaluated too. The first that differs is reported as bad data.
  bool verifies = false;
  bool is_after_bad_data = false;
};

// Goes on with a run. Unless it `may_wait`, it stops short of waiting for other ranks, and gives
// nothing. Another thread may then call it again.
using Run = std::function<std::optional<Outcome>(bool may_wait)>;

// `computation` has no calls, and no standalone nodes.
Run interpret(const ir::Computation& computation, std::span<const Argument> arguments,
              std::vector<ir::Scalar> parameters, Interpretation how,
              const compile::Compiler& compiler, StageCache& stages, const InterpreterHooks& hooks);

}  // namespace torch_pjrt::runtime
