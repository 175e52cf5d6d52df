// scaled_dot_product_attention, which PyTorch would take apart on a device that it does not know.
#include <ATen/ATen.h>
#include <ATen/SDPBackend.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <cmath>

#include "dispatch/lowered_op.h"
#include "runtime/runtime.h"

namespace torch_pjrt::composite {
namespace {

using Stack = torch::jit::Stack;
constexpr const char* kDropoutAttention = "torch_pjrt::dropout_attention";
constexpr const char* kDropoutAttentionBackward = "torch_pjrt::dropout_attention_backward";

torch::autograd::variable_list tensors_from(const char* op, Stack stack) {
  c10::Dispatcher::singleton().findSchemaOrThrow(op, "").callBoxed(stack);
  return {stack[0].toTensor(), stack[1].toTensor(), stack[2].toTensor()};
}

// The CPU has no such op, and keeps all the weights and their mask. Here the backward pass makes
// both again, from the key that the forward pass drew.
struct DropoutAttention : torch::autograd::Function<DropoutAttention> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& query,
                            const at::Tensor& key, const at::Tensor& value,
                            const std::optional<at::Tensor>& mask, double dropout, bool causal,
                            std::optional<double> scale) {
    const auto made = tensors_from(kDropoutAttention,
                                   {query, key, value, mask, dropout, causal, scale, std::nullopt});
    context->save_for_backward(
        {query, key, value, mask.value_or(at::Tensor()), made[0], made[1], made[2]});
    context->saved_data = {{"dropout", dropout}, {"causal", causal}, {"scale", scale}};
    return made[0];
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& grads) {
    TORCH_CHECK(!at::GradMode::is_enabled(),
                "scaled_dot_product_attention has no second derivative on an accelerator, unless "
                "it is called under sdpa_kernel(SDPBackend.MATH)");
    const auto saved = context->get_saved_variables();
    auto& settings = context->saved_data;
    auto gradients =
        tensors_from(kDropoutAttentionBackward,
                     {saved[0], saved[1], saved[2], saved[3].defined() ? saved[3] : c10::IValue(),
                      settings["dropout"], settings["causal"], settings["scale"], saved[4],
                      saved[5], saved[6], grads[0]});
    gradients.resize(7);
    return gradients;
  }
};

// For torch.compile. The results are contiguous.
void dropout_attention_shapes(const c10::OperatorHandle& op, Stack* stack) {
  const Stack given = torch::jit::pop(*stack, op.schema().arguments().size());
  const at::Tensor& query = given[0].toTensor();
  if (op.operator_name().name == kDropoutAttentionBackward) {
    for (const c10::IValue& each : std::span(given).first(3))
      stack->emplace_back(at::empty_symint(each.toTensor().sym_sizes(), query.options()));
    return;
  }
  std::vector<c10::SymInt> sizes = query.sym_sizes().vec();
  sizes.back() = given[2].toTensor().sym_size(-1);
  const auto wide = query.options().dtype(at::promote_types(query.scalar_type(), at::kFloat));
  torch::jit::push(*stack, at::empty_symint(sizes, query.options()),
                   at::empty_symint(query.sym_sizes().slice(0, 3), wide),
                   at::empty({}, query.options().dtype(at::kLong)));
}

// Takes the path that the CPU would, so that attention is one op and has the CPU's strides.
at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const std::optional<at::Tensor>& mask, double dropout, bool causal,
                     std::optional<double> scale, bool grouped) {
  const bool fuses_dropout =
      dropout > 0 && dropout < 1 && runtime::Runtime::get().records_for_accelerator();
  const auto choice = static_cast<at::SDPBackend>(at::native::_fused_sdp_choice_cpp(
      query, key, value, mask, fuses_dropout ? 0 : dropout, causal, scale, grouped));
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
  if (fuses_dropout)
    return DropoutAttention::apply(query, key, value, bias, dropout, causal, scale);
  return std::get<0>(at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, dropout,
                                                                     causal, bias, scale));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_pjrt, library) {
  using torch::CppFunction;
  const std::string given =
      "(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, "
      "bool is_causal, float? scale, ";
  const std::string results = ") -> (Tensor, Tensor, Tensor)";
  library.def((kDropoutAttention + given + "Generator? generator" + results).c_str(),
              {at::Tag::nondeterministic_seeded});
  library.def((kDropoutAttentionBackward + given +
               "Tensor out, Tensor logsumexp, Tensor seed, Tensor grad_out" + results)
                  .c_str());
  for (const char* name : {kDropoutAttention, kDropoutAttentionBackward}) {
    library.impl(name, c10::kMeta, CppFunction::makeFromBoxedFunction<&dropout_attention_shapes>());
    library.impl(name, c10::kXLA,
                 CppFunction::makeFromBoxedFunctor(std::make_unique<dispatch::LoweredOp>(
                     c10::Dispatcher::singleton().findSchemaOrThrow(name, ""),
                     &ops::lowerings().entries().at(name))));
  }
}

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  library.impl("scaled_dot_product_attention", TORCH_FN(attention));
}

TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) {
  library.impl("scaled_dot_product_attention", TORCH_FN(attention));
}

}  // namespace torch_pjrt::composite
