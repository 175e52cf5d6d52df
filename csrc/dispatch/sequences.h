// A generation loop appends to a few small integer tensors on every step: tokens, positions, a
// mask. Recorded, their ever new shapes would have the whole model compiled again for each token.
// So once a tensor is seen to grow from program to program, the host does the bookkeeping on it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace torch_pjrt::dispatch {

// Takes the arguments of `cat`, and notes if they make a sequence grow again.
void watch_append(const torch::jit::Stack& stack);
void note_appended(const at::Tensor& result);

// Runs the op, if it is bookkeeping on a sequence. Else it leaves the call ready for recording.
bool run_if_bookkeeping(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace torch_pjrt::dispatch
