#include "tensor/transfer.h"

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>

#include "runtime/runtime.h"
#include "tensor/errors.h"
#include "tensor/float8.h"
#include "tensor/guard.h"
#include "tensor/tensor.h"
#include "trace/capture.h"

namespace torch_pjrt::tensor {
namespace {

void copy_lazy_flags(const at::Tensor& to, const at::Tensor& from) {
  to._set_conj(from.is_conj());
  to._set_neg(from.is_neg());
}

void upload(const trace::Place& place, const ir::Geometry& view, const at::Tensor& host) {
  with_torch_errors([&] { runtime::Runtime::get().upload(place, view, host.const_data_ptr()); });
}

}  // namespace

at::Tensor to_host(const at::Tensor& tensor) {
  if (is_float8(tensor)) return retyped(to_host(retyped(tensor, at::kByte)), tensor.scalar_type());
  const DeviceScope scope = on_device_of(tensor);
  const ir::Geometry view = geometry_of(tensor);
  at::Tensor host = at::detail::empty_strided_cpu(view.sizes, view.strides, tensor.scalar_type());
  copy_lazy_flags(host, tensor);
  if (view.extent == 0) return host;
  const trace::Place place = place_of(tensor, view);
  const std::span bytes(static_cast<std::byte*>(host.data_ptr()), view.extent);
  with_torch_errors([&] {
    runtime::Runtime::get().download(*place.storage, place.offset * size_of(view.dtype), bytes);
  });
  return host;
}

at::Tensor to_device(const at::Tensor& host) {
  if (is_float8(host)) return retyped(to_device(retyped(host, at::kByte)), host.scalar_type());
  const ir::Geometry view = geometry_of(host);
  check_supported(view.dtype);
  at::Tensor tensor = new_tensor(view);
  copy_lazy_flags(tensor, host);
  if (view.extent == 0) return tensor;
  const Type whole{view.dtype, {view.extent / size_of(view.dtype)}};
  upload(place_of(tensor, view), view.dense ? view : ir::Geometry::contiguous(whole), host);
  return tensor;
}

void give_bytes_a_dtype(const at::Tensor& tensor) {
  if (is_float8(tensor)) return;
  const DeviceScope scope = on_device_of(tensor);
  const ir::Geometry view = geometry_of(tensor);
  trace::Storage& storage = storage_of(tensor);
  const int64_t size = size_of(view.dtype);
  if (view.dtype == DType::kU8 || storage.bytes() % size != 0 ||
      trace::Capture::current() != nullptr ||
      !runtime::Runtime::get().tape().holds_ready_bytes(storage)) {
    return;
  }
  const bool fills = view.dense && view.extent == storage.bytes();
  const auto whole =
      fills ? view : ir::Geometry::contiguous({view.dtype, {storage.bytes() / size}});
  const at::Tensor host = to_host(tensor_over(tensor.storage(), whole));
  const std::span bytes(static_cast<const uint8_t*>(host.const_data_ptr()), host.nbytes());
  if (view.dtype == DType::kBool && std::ranges::max(bytes) > 1) return;  // They would be lost.
  upload({&storage, 0}, whole, host);
}

void write_from_host(const at::Tensor& to, const at::Tensor& host) {
  if (is_float8(to))
    return write_from_host(retyped(to, at::kByte), retyped(host.to(to.scalar_type()), at::kByte));
  const DeviceScope scope = on_device_of(to);
  at::assert_no_internal_overlap(to);
  const ir::Geometry view = geometry_of(to);
  at::Tensor staged = host;
  if (!view.dense || !host.is_cpu() || host.dtype() != to.dtype() || host.sizes() != to.sizes() ||
      host.strides() != to.strides() || host.is_conj() != to.is_conj() ||
      host.is_neg() != to.is_neg()) {
    const Dims strides = view.dense ? view.strides : ir::Geometry::contiguous(view.type()).strides;
    staged = at::detail::empty_strided_cpu(view.sizes, strides, to.scalar_type());
    copy_lazy_flags(staged, to);
    staged.copy_(host);
  }
  if (view.extent == 0) return;
  upload(place_of(to, view), view, staged);
}

}  // namespace torch_pjrt::tensor
