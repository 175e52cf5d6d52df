#include "interpret/own_kernels.h"

#include <ATen/ATen.h>

namespace torch_pjrt::interpret {
namespace {

bool repeat_each(const OwnCall& call) {
  call.result(0).copy_(at::repeat_interleave(call.tensor(0), call.arguments[1].toInt()));
  return true;
}

}  // namespace

const c10::IValue* OwnCall::find(std::string_view name) const {
  const std::optional<int> position = op.schema().argumentIndexWithName(name);
  if (!position) return nullptr;
  const c10::IValue& value = arguments[*position];
  return value.isNone() || (value.isTensor() && !value.toTensor().defined()) ? nullptr : &value;
}

OwnKernel own_kernel_of(const c10::OperatorHandle& op) {
  static const OwnKernels* const all = [] {
    auto* kernels = new OwnKernels{{"torch_pjrt::repeat_interleave", repeat_each}};
    add_convolution_kernels(*kernels);
    add_other_tuned_kernels(*kernels);
    add_product_kernels(*kernels);
    add_random_kernels(*kernels);
    add_recurrent_kernels(*kernels);
    return kernels;
  }();
  const auto found = all->find(op.operator_name().name);
  return found != all->end() ? found->second : nullptr;
}

}  // namespace torch_pjrt::interpret
