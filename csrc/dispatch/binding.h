#pragma once

#include "dispatch/arguments.h"
#include "interpret/bound_op.h"

namespace torch_pjrt::dispatch {

// Starts the evaluation of a call: keeps its static arguments, and leaves holes for the others,
// numbered as Arguments has them. It keeps no tensor.
interpret::BoundOp bind_arguments(const c10::OperatorHandle& op, const std::vector<Role>& roles,
                                  c10::ArrayRef<c10::IValue> values);

}  // namespace torch_pjrt::dispatch
