#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "base/metrics.h"
#include "dispatch/call_plan.h"
#include "trace/storage.h"

namespace torch_pjrt::dispatch {

// The xla kernel of one ATen overload that has a lowering, or else a decomposition.
class LoweredOp final : public c10::OperatorKernel {
 public:
  // `out_form` is the out= overload that the CPU's kernel of `op` itself is made from, if any.
  LoweredOp(c10::OperatorHandle op, const ops::Lowering* lowering,
            std::optional<c10::OperatorHandle> out_form = std::nullopt);

  void record(torch::jit::Stack& stack);
  void operator()(const c10::OperatorHandle& /*op*/, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) {
    traits_.per_tensor ? record_each(*stack) : record(*stack);
  }

 private:
  void record_each(torch::jit::Stack& stack);
  void append(const CallPlan& plan, Arguments& arguments) const;

  c10::OperatorHandle op_;
  std::optional<c10::OperatorHandle> out_form_;
  const ops::Lowering* lowering_;
  ops::Traits traits_;
  bool is_convolution_;
  std::vector<Role> roles_;
  Counter& calls_;
  Cache<std::shared_ptr<const CallPlan>> plans_;
};

// Appends a node to the tape, and cuts a tape that has grown too long.
void record_node(const ir::PrimitivePtr& primitive, std::span<const trace::Place> operands,
                 std::span<const ir::Scalar> scalars, std::span<const trace::Place> results);

}  // namespace torch_pjrt::dispatch
