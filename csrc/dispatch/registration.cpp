// Decides which kernel serves each ATen op. What has none of ours takes PyTorch's
// composite kernel if it has one, else its decomposition, else the fallback.
#include <ATen/ATen.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_native.h>
#include <torch/csrc/jit/frontend/tracer.h>
#include <torch/library.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <ranges>
#include <unordered_map>

#include "dispatch/decomposition.h"
#include "dispatch/fallback.h"
#include "dispatch/lowered_op.h"
#include "dispatch/sequences.h"

namespace torch_pjrt::dispatch {
namespace {

using Overloads = std::multimap<std::string, c10::OperatorHandle>;

// Their CPU kernels touch no data themselves: they change metadata, or call other ATen ops.
constexpr std::array kDeviceNeutral = {
    "is_set_to",          "native_dropout", "native_dropout_backward", "set_.source_Storage",
    "set_.source_Tensor", "unfold",         "view_as_complex",         "view_as_real"};

// They have no input on the device, or give their answer to the host, so running them on the host
// costs no extra read and is not counted as a fallback.
constexpr std::array kHostSide = {"_assert_async",
                                  "_assert_async.msg",
                                  "_nested_tensor_from_mask_left_aligned",
                                  "arange.start_out",
                                  "equal",
                                  "eye.m_out",
                                  "eye.out",
                                  "linspace.out",
                                  "logspace.out",
                                  "range.out",
                                  "tril_indices",
                                  "triu_indices"};

void run_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// The CPU's _foreach kernels are loops over the op for one tensor.
void run_foreach(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const ForeachScope scope;
  run_cpu_kernel(op, stack);
}

void run_cat(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static auto* const kernel = new LoweredOp(op, &ops::lowerings().entries().at("cat"));
  watch_append(*stack);
  kernel->record(*stack);
  note_appended(stack->back().toTensor());
}

// Null for an op that has no decomposition.
LoweredOp* decomposed(const c10::OperatorHandle& op) {
  static auto* const known = new std::unordered_map<c10::OperatorName, std::unique_ptr<LoweredOp>>;
  static std::mutex mutex;
  std::unique_lock lock(mutex);
  if (const auto found = known->find(op.operator_name()); found != known->end())
    return found->second.get();
  lock.unlock();  // The question is for Python.
  auto made = has_decomposition(op) ? std::make_unique<LoweredOp>(op, nullptr) : nullptr;
  lock.lock();
  return known->try_emplace(op.operator_name(), std::move(made)).first->second.get();
}

void run_without_lowering(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  // Some composite kernels are withheld from the xla key for the sake of backends without views.
  if (op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional) &&
      !op.hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
    run_cpu_kernel(op, stack);
  } else if (LoweredOp* kernel = is_being_decomposed(op) ? nullptr : decomposed(op)) {
    kernel->record(*stack);
  } else {
    fall_back(op, stack);
  }
}

// torch.jit.trace records `_convolution`, which the CPU's `convolution` calls, and not the latter.
void run_convolution(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static auto* const kernel = new LoweredOp(op, &ops::lowerings().entries().at("convolution"));
  if (!torch::jit::tracer::isTracing()) {
    kernel->record(*stack);
    return;
  }
  torch::jit::push(*stack, /*benchmark=*/false, /*deterministic=*/false, /*cudnn_enabled=*/true,
                   /*allow_tf32=*/true);
  c10::Dispatcher::singleton().findSchemaOrThrow("aten::_convolution", "").callBoxed(stack);
}

// PyTorch's structured kernels allocate a result, and then do what their out= form does.
std::optional<c10::OperatorHandle> out_form_of(const c10::OperatorHandle& op,
                                               const std::vector<c10::OperatorHandle>& forms) {
  if (op.schema().is_mutable() ||
      !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional) ||
      !op.hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
    return std::nullopt;
  }
  const auto found = std::ranges::find_if(forms, [](const c10::OperatorHandle& form) {
    return form.schema().arguments().back().is_out();
  });
  return found != forms.end() ? std::optional(*found) : std::nullopt;
}

torch::CppFunction kernel_of(const c10::OperatorHandle& op, const ops::Lowering& lowering,
                             const std::vector<c10::OperatorHandle>& forms) {
  using torch::CppFunction;
  const std::string name = c10::toString(op.operator_name());
  if (name == "aten::cat") return CppFunction::makeFromBoxedFunction<&run_cat>();
  if (name == "aten::convolution") return CppFunction::makeFromBoxedFunction<&run_convolution>();
  return CppFunction::makeFromBoxedFunctor(
      std::make_unique<LoweredOp>(op, &lowering, out_form_of(op, forms)));
}

std::string qualified_name(const c10::OperatorHandle& op) {
  return c10::toString(op.operator_name());
}

bool take_same_inputs(const c10::OperatorHandle& a, const c10::OperatorHandle& b) {
  const auto inputs = [](const c10::OperatorHandle& op) {
    std::vector<std::string> described;
    for (const c10::Argument& argument : op.schema().arguments()) {
      if (!argument.is_out()) described.push_back(argument.type()->str() + ' ' + argument.name());
    }
    return described;
  };
  return inputs(a) == inputs(b);
}

// The overload `name` with its in-place and out= forms, but for those that PyTorch derives itself.
std::vector<c10::OperatorHandle> forms_of(const std::string& name, const Overloads& overloads) {
  const size_t dot = name.find('.');
  const std::string base = "aten::" + name.substr(0, dot);
  const c10::OperatorHandle named = c10::Dispatcher::singleton().findSchemaOrThrow(
      base.c_str(), dot == std::string::npos ? "" : name.c_str() + dot + 1);
  std::vector<c10::OperatorHandle> forms;
  for (const std::string& spelling : {base, base + '_'}) {
    const auto [first, last] = overloads.equal_range(spelling);
    for (const auto& [_, op] : std::ranges::subrange(first, last)) {
      const bool derived =
          op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) ||
          (op.hasTag(at::Tag::generated) && op != named);
      if (!derived && take_same_inputs(op, named)) forms.push_back(op);
    }
  }
  return forms;
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  using torch::CppFunction;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  Overloads overloads;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (const auto op = dispatcher.findSchema(name)) overloads.emplace(name.name, *op);
  }
  for (const auto& [name, lowering] : ops::lowerings().entries()) {
    if (name == "copy_" || name.starts_with("torch_pjrt::")) continue;  // Registered elsewhere.
    const std::vector<c10::OperatorHandle> forms = forms_of(name, overloads);
    for (const c10::OperatorHandle& op : forms) {
      library.impl(qualified_name(op).c_str(), kernel_of(op, lowering, forms));
    }
  }
  for (const auto& [name, op] : overloads) {
    if (name.starts_with("aten::_foreach_") && !op.hasTag(at::Tag::generated)) {
      library.impl(qualified_name(op).c_str(), CppFunction::makeFromBoxedFunction<&run_foreach>());
    }
  }
  for (const char* name : kDeviceNeutral) {
    library.impl(name, CppFunction::makeFromBoxedFunction<&run_cpu_kernel>());
  }
  // Nearly every view comes down to one of these, so they are spared the boxing.
  library.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  library.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  library.impl("view", TORCH_FN(at::native::view));
  for (const char* name : kHostSide) {
    library.impl(name, CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
}

TORCH_LIBRARY_IMPL(_, XLA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_without_lowering>());
}

}  // namespace torch_pjrt::dispatch
