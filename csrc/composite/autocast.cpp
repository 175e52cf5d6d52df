// torch.autocast("xla") casts the ops that torch.autocast("cpu") does, and in the same way.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <span>

#include "dispatch/cpu_run.h"

namespace torch_pjrt::composite {
namespace {

// PyTorch tells which ops have a policy, but not which. All but these run in float32.
constexpr auto kLowPrecision = std::to_array<std::string_view>({"_convolution",
                                                                "_native_multi_head_attention",
                                                                "addbmm",
                                                                "addmm",
                                                                "baddbmm",
                                                                "bmm",
                                                                "conv1d",
                                                                "conv2d",
                                                                "conv3d",
                                                                "conv_tbc",
                                                                "conv_transpose1d",
                                                                "conv_transpose2d",
                                                                "conv_transpose3d",
                                                                "linalg_vecdot",
                                                                "linear",
                                                                "lstm",
                                                                "matmul",
                                                                "mkldnn_rnn_layer",
                                                                "mm",
                                                                "prelu",
                                                                "scaled_dot_product_attention"});
constexpr auto kWidest = std::to_array<std::string_view>({"cat", "index_copy", "stack"});

enum class Policy : uint8_t { kLow, kFloat, kWide };

template <Policy kPolicy>
void cast_and_call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastXLA);
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  c10::ScalarType dtype =
      kPolicy == Policy::kFloat ? at::kFloat : at::autocast::get_autocast_dtype(at::kXLA);
  for (const c10::IValue& value : kPolicy == Policy::kWide ? arguments : arguments.first(0)) {
    dispatch::map_tensors(value, [&](const at::Tensor& tensor) {
      dtype = at::autocast::prioritize(dtype, tensor, at::kXLA);
      return tensor;
    });
  }
  for (c10::IValue& value : arguments) {
    value = dispatch::map_tensors(value, [&](const at::Tensor& tensor) {
      return at::autocast::cached_cast(dtype, tensor, at::kXLA);
    });
  }
  op.callBoxed(stack);
}

torch::CppFunction kernel_for(std::string_view name) {
  using torch::CppFunction;
  if (std::ranges::count(kLowPrecision, name) != 0) {
    return CppFunction::makeFromBoxedFunction<&cast_and_call<Policy::kLow>>();
  }
  return std::ranges::count(kWidest, name) != 0
             ? CppFunction::makeFromBoxedFunction<&cast_and_call<Policy::kWide>>()
             : CppFunction::makeFromBoxedFunction<&cast_and_call<Policy::kFloat>>();
}

}  // namespace

TORCH_LIBRARY_IMPL(_, AutocastXLA, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutocastXLA, library) {
  library.impl("lstm.input", kernel_for("lstm"));  // The CPU casts the op that serves it there.
  constexpr std::string_view kPrefix = "aten::";
  for (const c10::OperatorName& name :
       c10::Dispatcher::singleton().getAllOpNamesForDispatchKey(c10::DispatchKey::AutocastCPU)) {
    if (!name.name.starts_with(kPrefix)) continue;
    library.impl(c10::toString(name).c_str(), kernel_for(name.name.substr(kPrefix.size())));
  }
}

}  // namespace torch_pjrt::composite
