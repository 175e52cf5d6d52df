// The probe asks the CPU's own kernel what a call would do, without doing its work. That raises
// PyTorch's exact error for bad arguments, and gives the CPU's exact strides and dtypes for good
// ones. The meta kernels do neither reliably.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "graph/geometry.h"
#include "ops/table.h"

namespace torch_pjrt::device {

// Tensors are numbered: first the call's xla arguments, then the new ones.
struct CallShapes {
  struct Argument {
    bool is_out;
    bool is_resized;
  };

  std::vector<Argument> arguments;
  // Each tensor's, after the call.
  std::vector<graph::Geometry> geometries;
  // Absent where the op returns no tensor.
  std::vector<std::optional<size_t>> returns;
};

// `traits` is null for an op without a lowering, of which less is known.
CallShapes probe(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values,
                 const ops::Traits* traits);

// Raises if the CPU would refuse the way in which the arguments overlap.
void probe_overlap(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values,
                   const ops::Traits* traits, bool resizes);

}  // namespace torch_pjrt::device
