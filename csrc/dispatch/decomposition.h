// An op without a lowering may have a decomposition, in PyTorch's Python. That runs once for each
// signature, on a tape of its own, and becomes a primitive like any other.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>

#include "dispatch/call_plan.h"

namespace torch_pjrt::dispatch {

// Gives a tensor for each that the op returns, or nothing if it cannot serve these arguments.
using Decompose = std::function<std::optional<std::vector<std::optional<at::Tensor>>>(
    const c10::OperatorHandle&, const torch::jit::Stack&)>;

void set_decompositions(std::function<bool(const c10::OperatorHandle&)> exists, Decompose run);

bool has_decomposition(const c10::OperatorHandle& op);
// Some decompositions only lead back to their own op.
bool is_being_decomposed(const c10::OperatorHandle& op);

CallPlan plan_decomposition(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values);

}  // namespace torch_pjrt::dispatch
