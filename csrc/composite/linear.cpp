// F.linear. For any device but "xla", PyTorch makes a batch of sequences one addmm, which adds the
// bias before it rounds, and in the same trip through memory.
#include <ATen/ATen.h>
#include <ATen/ops/linear_native.h>
#include <torch/library.h>

#include <numeric>

#include "runtime/runtime.h"

namespace torch_pjrt::composite {
namespace {

at::Tensor linear(const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias) {
  // Under SPMD, a result whose axes are merged could not keep its sharding.
  const bool is_one_addmm = input.dim() > 2 && weight.dim() == 2 && bias && bias->defined() &&
                            bias->dim() == 1 && input.layout() == at::kStrided &&
                            weight.layout() == at::kStrided && input.is_contiguous_or_false() &&
                            !runtime::Runtime::is_spmd();
  if (!is_one_addmm) return at::native::linear(input, weight, bias);
  c10::SymDimVector sizes(input.sym_sizes().begin(), input.sym_sizes().end() - 1);
  const c10::SymInt rows =
      std::accumulate(sizes.begin(), sizes.end(), c10::SymInt(1), std::multiplies<>());
  sizes.push_back(weight.sym_size(0));
  return at::addmm(*bias, input.reshape_symint({rows, input.sym_size(-1)}), weight.t())
      .view_symint(sizes);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, library) { library.impl("linear", TORCH_FN(composite::linear)); }

TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) {
  library.impl("linear", TORCH_FN(composite::linear));
}

}  // namespace torch_pjrt::composite
