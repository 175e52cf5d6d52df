// The probe asks the CPU's own kernel what a call would do, without doing its work. That raises
// PyTorch's exact error for bad arguments, and gives the CPU's exact strides and dtypes for good
// ones. The meta kernels do neither reliably.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "dispatch/call_shapes.h"
#include "ops/table.h"

namespace torch_pjrt::dispatch {

// `traits` is null for an op without a lowering, of which less is known.
CallShapes probe(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values,
                 const ops::Traits* traits);

// Raises if the CPU would refuse the way in which the arguments overlap.
void probe_overlap(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values,
                   const ops::Traits* traits, bool resizes);

}  // namespace torch_pjrt::dispatch
