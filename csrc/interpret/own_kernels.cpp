#include "interpret/own_kernels.h"

#include <ATen/ATen.h>

namespace torch_pjrt::interpret {
namespace {

bool repeat_each(const OwnCall& call) {
  call.result(0).copy_(at::repeat_interleave(call.tensor(0), call.arguments[1].toInt()));
  return true;
}

// ATen's gradient writes out of bounds for a window that is all padding. The lowering serves then.
template <int kRank>
bool refuse_empty_windows(const OwnCall& call) {
  const auto exceeds = [&](const char* name, int64_t usual) {
    return std::ranges::any_of(call.find(name)->toIntVector(),
                               [&](int64_t each) { return each > usual; });
  };
  if (!exceeds("dilation", 1) || !exceeds("padding", 0)) return false;
  const c10::IntArrayRef sizes = call.tensor(1).sizes();
  const int64_t plane = c10::multiply_integers(sizes.slice(sizes.size() - kRank));
  TORCH_CHECK_INDEX(call.find("indices")->toTensor().lt(plane).all().item<bool>(),
                    "an empty window");
  return false;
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
    auto* kernels =
        new OwnKernels{{"torch_pjrt::repeat_interleave", repeat_each},
                       {"aten::max_pool2d_with_indices_backward", refuse_empty_windows<2>},
                       {"aten::max_pool3d_with_indices_backward", refuse_empty_windows<3>}};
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
