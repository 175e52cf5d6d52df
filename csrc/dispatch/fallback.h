#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace torch_pjrt::dispatch {

// Reads the operands, runs the CPU's kernel, and writes the results back.
void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack);
// The same for an op that ought to have run on the device: counts it, and warns the first time.
void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace torch_pjrt::dispatch
