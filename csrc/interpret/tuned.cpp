#include "interpret/tuned.h"

#include <ATen/ATen.h>

#include "interpret/parallel.h"
#include "tensor/tensor.h"

namespace torch_pjrt::interpret {
namespace {

using at::Tensor;

c10::SmallVector<cpu::Array, 10> arrays_of(at::TensorList tensors) {
  c10::SmallVector<cpu::Array, 10> arrays;
  for (const Tensor& each : tensors) {
    arrays.push_back({each.data_ptr(), tensor::to_dtype(each.scalar_type()), each.sizes()});
    if (!each.is_contiguous()) arrays.back().strides = each.strides();
  }
  return arrays;
}

}  // namespace

void run_kernel(const cpu::Kernel& kernel, c10::ArrayRef<cpu::Array> operands,
                c10::ArrayRef<cpu::Array> results, c10::IntArrayRef config, const OwnCall* whole) {
  const cpu::KernelCall call{operands, results, config, aten_threads()};
  kernel(call);
  if (whole != nullptr && !whole->op.schema().is_mutable())
    whole->direct_call.remember(kernel, call, whole->evaluation);
}

void run_on_tensors(const cpu::Kernel& kernel, at::TensorList operands, at::TensorList results,
                    c10::IntArrayRef config, const OwnCall* whole) {
  run_kernel(kernel, arrays_of(operands), arrays_of(results), config, whole);
}

bool allows_kernels(const OwnCall& call) {
  const auto is_plain = [](const c10::IValue& value) {
    return !value.isTensor() || !value.toTensor().defined() ||
           (!value.toTensor().is_neg() && value.toTensor().numel() != 0);
  };
  return call.evaluation.target.cpu_kernels && std::ranges::all_of(call.arguments, is_plain);
}

bool suits_float32_kernels(const OwnCall& call) {
  const auto is_float32 = [](const ir::Geometry& array) { return array.dtype == DType::kF32; };
  return allows_kernels(call) &&
         std::ranges::all_of(call.evaluation.operand_geometries, is_float32) &&
         std::ranges::all_of(call.evaluation.result_geometries, is_float32);
}

KernelResult::KernelResult(Tensor wanted, at::ScalarType dtype) : wanted(std::move(wanted)) {
  const bool fits = this->wanted.is_contiguous() && this->wanted.scalar_type() == dtype;
  written = fits ? this->wanted : at::empty(this->wanted.sizes(), at::dtype(dtype));
}

void KernelResult::finish() const {
  if (!written.is_same(wanted)) wanted.copy_(written);
}

}  // namespace torch_pjrt::interpret
