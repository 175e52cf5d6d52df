// The device has no sparse tensors. An embedding with `sparse=True` gets a dense gradient, in which
// the rows that were not looked up are negative zeros. Sums and scaling keep that mark, by which
// SparseAdam tells such a row from one whose gradient happens to be zero.
#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace torch_pjrt::composite {
namespace {

at::Tensor mark_absent_rows(const at::Tensor& gradient, const at::Tensor& indices,
                            c10::SymInt padding) {
  const at::Tensor ones = indices.new_ones({1}, at::kFloat).expand_symint({indices.sym_numel(), 1});
  const at::Tensor lookups = at::embedding_dense_backward_symint(
      ones, indices.flatten(), gradient.sym_size(0), std::move(padding), false);
  return at::where(lookups > 0, gradient, -0.0);
}

at::Tensor embedding_backward(const at::Tensor& grad, const at::Tensor& indices, c10::SymInt rows,
                              c10::SymInt padding, bool scale_by_frequency, bool sparse) {
  const at::Tensor dense = at::embedding_dense_backward_symint(grad, indices, std::move(rows),
                                                               padding, scale_by_frequency);
  return sparse ? mark_absent_rows(dense, indices, std::move(padding)) : dense;
}

void embedding_bag_backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto argument = [&](const char* name) -> c10::IValue& {
    const size_t count = op.schema().arguments().size();
    return torch::jit::peek(*stack, op.schema().argumentIndexWithName(name).value_or(0), count);
  };
  const bool sparse = std::exchange(argument("sparse"), false).toBool();
  const at::Tensor indices = argument("indices").toTensor();
  const int64_t padding = argument("padding_idx").toInt();
  // Autograd's own kernel, which is the same for every device.
  op.callBoxedForDispatchKey(c10::DispatchKey::AutogradCPU, *stack);
  if (sparse) stack->back() = mark_absent_rows(stack->back().toTensor(), indices, padding);
}

void refuse_layout(const c10::OperatorHandle& op, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, op.operator_name(),
                              ": expected strided tensors on the xla device, got a sparse one. "
                              "Call to_dense(), or keep it on the CPU");
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) {
  library.impl("embedding_backward", TORCH_FN(composite::embedding_backward));
  library.impl("_embedding_bag_backward",
               torch::CppFunction::makeFromBoxedFunction<&embedding_bag_backward>());
}

TORCH_LIBRARY_IMPL(_, SparseXLA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_layout>());
}

TORCH_LIBRARY_IMPL(_, SparseCsrXLA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_layout>());
}

}  // namespace torch_pjrt::composite
