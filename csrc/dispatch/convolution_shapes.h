// The shapes of a convolution and of its gradients. The CPU chooses a kernel, and with it the
// layout, by the sizes, so a miniature would not do.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "dispatch/call_shapes.h"

namespace torch_pjrt::dispatch {

bool is_convolution(const c10::OperatorHandle& op);

// Nothing for a call that is at all unusual, which the CPU's kernel then has to judge.
std::optional<CallShapes> convolution_shapes(const c10::OperatorHandle& op,
                                             c10::ArrayRef<c10::IValue> values);

}  // namespace torch_pjrt::dispatch
