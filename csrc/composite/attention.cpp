// scaled_dot_product_attention, which PyTorch would take apart on a device that it does not know.
#include <ATen/ATen.h>
#include <ATen/SDPBackend.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <torch/library.h>

#include <cmath>

namespace torch_pjrt::composite {
namespace {

// Takes the path that the CPU would, so that attention is one op and has the CPU's strides.
at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const std::optional<at::Tensor>& mask, double dropout, bool causal,
                     std::optional<double> scale, bool grouped) {
  const auto choice = static_cast<at::SDPBackend>(
      at::native::_fused_sdp_choice_cpp(query, key, value, mask, dropout, causal, scale, grouped));
  const bool alike = key.dtype() == query.dtype() && value.dtype() == query.dtype();
  if (choice != at::SDPBackend::flash_attention || !alike || query.dim() != 4 ||
      query.sym_numel() == 0) {
    return at::native::scaled_dot_product_attention(query, key, value, mask, dropout, causal, scale,
                                                    grouped);
  }
  std::optional<at::Tensor> bias = mask;
  if (mask && mask->defined() && mask->scalar_type() == at::kBool) {
    bias = at::where(*mask, 0.0, at::scalar_tensor(-HUGE_VAL, query.options()));
  }
  return std::get<0>(at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, dropout,
                                                                     causal, bias, scale));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  library.impl("scaled_dot_product_attention", TORCH_FN(attention));
}

TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) {
  library.impl("scaled_dot_product_attention", TORCH_FN(attention));
}

}  // namespace torch_pjrt::composite
