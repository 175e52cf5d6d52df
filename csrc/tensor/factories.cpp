// The kernels that make empty tensors, and that change a tensor's shape or storage.
#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <torch/library.h>

#include <algorithm>

#include "tensor/tensor.h"
#include "tensor/transfer.h"

namespace torch_pjrt::tensor {
namespace {

c10::ScalarType checked_options(std::optional<c10::ScalarType> dtype,
                                std::optional<c10::Layout> layout, std::optional<bool> pinned) {
  TORCH_CHECK(layout.value_or(at::kStrided) == at::kStrided, "xla tensors must be strided");
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  if (!c10::isFloat8Type(c10::dtype_or_default(dtype)))
    check_supported(to_dtype(c10::dtype_or_default(dtype)));
  return c10::dtype_or_default(dtype);
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                 std::optional<bool> pinned, std::optional<c10::MemoryFormat> format) {
  const DeviceScope scope(checked_index(device.value_or(xla_device())));
  return at::detail::empty_generic(sizes, allocator(), kXlaKeys,
                                   checked_options(dtype, layout, pinned), format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> layout,
                         std::optional<c10::Device> device, std::optional<bool> pinned) {
  const DeviceScope scope(checked_index(device.value_or(xla_device())));
  return at::detail::empty_strided_generic(sizes, strides, allocator(), kXlaKeys,
                                           checked_options(dtype, layout, pinned));
}

// Autograd's stand-in for a tensor of zeros, which no kernel ever sees.
at::Tensor zero_tensor(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                       std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                       std::optional<bool> pinned) {
  const DeviceScope scope(checked_index(device.value_or(xla_device())));
  return at::detail::empty_generic(sizes, allocator(), kXlaKeys.add(c10::DispatchKey::ZeroTensor),
                                   checked_options(dtype, layout, pinned), std::nullopt);
}

void record_stream(at::Tensor& /*self*/, c10::Stream /*stream*/) {}

Dims row_major_strides(c10::IntArrayRef sizes) {
  Dims strides(sizes.size(), 1);
  for (int64_t axis = std::ssize(sizes) - 2; axis >= 0; --axis) {
    strides[axis] = strides[axis + 1] * std::max<int64_t>(sizes[axis + 1], 1);
  }
  return strides;
}

const at::Tensor& resize(const at::Tensor& self, c10::IntArrayRef sizes,
                         std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(format != c10::MemoryFormat::Preserve, "Unsupported memory format", *format);
  if (self.sizes() != sizes) set_geometry(self, sizes, row_major_strides(sizes));
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): as the schema has it.
}

at::Tensor& set_storage(at::Tensor& self, c10::Storage storage, int64_t offset,
                        c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  at::native::checkSetStorage(self, std::move(storage), offset, sizes, strides);
  self.unsafeGetTensorImpl()->set_storage_offset(offset);
  set_geometry(self, sizes, strides.empty() ? row_major_strides(sizes) : strides.vec());
  give_bytes_a_dtype(self);
  return self;
}

at::Tensor& set_empty(at::Tensor& self) {
  const DeviceScope scope = on_device_of(self);
  return set_storage(self, new_storage(0), 0, {0}, {});
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  c10::SetAllocator(c10::DeviceType::XLA, allocator());
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  library.impl("_efficientzerotensor", TORCH_FN(zero_tensor));
  library.impl("record_stream", TORCH_FN(record_stream));
  library.impl("resize_", TORCH_FN(resize));
  library.impl("set_", TORCH_FN(set_empty));
  library.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
}

}  // namespace torch_pjrt::tensor
