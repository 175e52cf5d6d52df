// The kernels behind Tensor.copy_, Tensor.to, Tensor.clone and Tensor.item.
#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/_local_scalar_dense_native.h>
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/empty_like_native.h>
#include <torch/library.h>

#include "dispatch/lowered_op.h"
#include "dispatch/sequences.h"
#include "runtime/runtime.h"
#include "tensor/errors.h"
#include "tensor/float8.h"
#include "tensor/guard.h"
#include "tensor/tensor.h"
#include "tensor/transfer.h"

namespace torch_pjrt::dispatch {
namespace {

bool fills_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes();
}

bool can_share(const at::Tensor& to, const at::Tensor& from) {
  CacheKey to_geometry;
  CacheKey from_geometry;
  tensor::append_geometry(to_geometry, to);
  tensor::append_geometry(from_geometry, from);
  return to_geometry == from_geometry && fills_storage(to) && fills_storage(from);
}

void record_copy(const at::Tensor& to, const at::Tensor& from) {
  static auto* const op =
      new LoweredOp(c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", ""),
                    &ops::lowerings().entries().at("copy_"));
  torch::jit::Stack stack = {to, from, false};
  op->record(stack);
}

// The same values on the current device. Of a view, only its own elements travel.
at::Tensor brought_here(const at::Tensor& from) {
  const at::Tensor dense =
      fills_storage(from) && !from.is_conj() && !from.is_neg() ? from : from.clone();
  at::Tensor arrived = tensor::new_tensor(tensor::geometry_of(dense));
  runtime::Runtime& target = runtime::Runtime::get();
  const DeviceScope scope = tensor::on_device_of(from);
  tensor::with_torch_errors([&] {
    target.copy_from(runtime::Runtime::get(), tensor::storage_of(dense),
                     tensor::storage_of(arrived));
  });
  return arrived;
}

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool /*non_blocking*/) {
  const DeviceScope scope = tensor::on_device_of(to);
  runtime::Runtime& runtime = runtime::Runtime::get();
  TORCH_CHECK(!to._is_zerotensor(),
              "ZeroTensors are immutable. Please materialize the tensor using "
              "`.clone()`, if you want a mutable zero tensor.");
  if (from._is_zerotensor()) return to.zero_();
  if (to.is_same(from) || to.is_meta()) return to;
  if (!to.is_xla()) return to.copy_(tensor::to_host(from));
  if (from.is_xla() && tensor::is_float8(to)) {
    const at::Tensor bytes = from.dtype() == to.dtype()
                                 ? tensor::retyped(from, at::kByte)
                                 : tensor::float8_bytes_for(from, to.scalar_type());
    tensor::retyped(to, at::kByte).copy_(bytes);
    return to;
  }
  if (from.is_xla() && tensor::is_float8(from)) return copy(to, tensor::decode_float8(from), false);
  if (from.is_xla() && from.device() != to.device()) return copy(to, brought_here(from), false);
  if (from.is_xla() && can_share(to, from)) {
    runtime.tape().share(tensor::storage_of(to), tensor::storage_of(from));
    tensor::sequence_of(to).set_length(tensor::sequence_of(from).length());
  } else if (from.is_xla() || (from.is_cpu() && from.dim() == 0 && to.numel() > 1)) {
    record_copy(to, from);
  } else {
    tensor::write_from_host(to, from);
  }
  return to;
}

// PyTorch's kernels for these two forget a tensor's strides if the xla device is involved.
bool keeps_strides(const at::Tensor& like, std::optional<c10::Layout> layout,
                   std::optional<c10::MemoryFormat> format) {
  return like.layout() == at::kStrided && layout.value_or(at::kStrided) == at::kStrided &&
         format.value_or(c10::MemoryFormat::Preserve) == c10::MemoryFormat::Preserve;
}

at::Tensor empty_like(const at::Tensor& like, std::optional<c10::ScalarType> dtype,
                      std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                      std::optional<bool> pinned, std::optional<c10::MemoryFormat> format) {
  if (!keeps_strides(like, layout, format)) {
    return at::native::empty_like(like, dtype, layout, device, pinned, format);
  }
  const Dims strides = like.is_non_overlapping_and_dense()
                           ? like.strides().vec()
                           : at::infer_dense_strides(like.sizes(), like.strides());
  return at::empty_strided(like.sizes(), strides, dtype.value_or(like.scalar_type()), layout,
                           device.value_or(like.device()), pinned);
}

at::Tensor to_copy(const at::Tensor& from, std::optional<c10::ScalarType> dtype,
                   std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                   std::optional<bool> pinned, bool non_blocking,
                   std::optional<c10::MemoryFormat> format) {
  if (!keeps_strides(from, layout, format)) {
    return at::native::_to_copy(from, dtype, layout, device, pinned, non_blocking, format);
  }
  return dispatch::empty_like(from, dtype, layout, device, pinned, format).copy_(from);
}

at::Scalar item(const at::Tensor& tensor) {
  return at::native::_local_scalar_dense_cpu(tensor::to_host(tensor));
}

// Module.to keeps a Parameter's identity, and so its ties, if its data can be swapped in place.
bool can_swap_data(const at::Tensor& self, const at::Tensor& from) {
  const auto is_dense = [](const at::Tensor& tensor) {
    return (tensor.is_xla() || tensor.is_cpu()) && tensor.key_set().has(c10::DispatchKey::Dense);
  };
  return is_dense(self) && is_dense(from);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  library.impl("empty_like", TORCH_FN(dispatch::empty_like));
  library.impl("_to_copy", TORCH_FN(to_copy));
  library.impl("copy_", TORCH_FN(copy));
  library.impl("_local_scalar_dense", TORCH_FN(item));
  library.impl("_has_compatible_shallow_copy_type", TORCH_FN(can_swap_data));
}

TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) {
  library.impl("_has_compatible_shallow_copy_type", TORCH_FN(can_swap_data));
}

}  // namespace torch_pjrt::dispatch
