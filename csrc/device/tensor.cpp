#include "device/tensor.h"

#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <atomic>

#include "base/process.h"
#include "device/errors.h"
#include "device/guard.h"
#include "device/sequences.h"
#include "device/transfer.h"
#include "graph/runtime.h"

namespace torch_pjrt::device {
namespace {

constexpr std::array kScalarTypes = {at::kBool,   at::kChar,         at::kShort,        at::kInt,
                                     at::kLong,   at::kByte,         at::kUInt16,       at::kUInt32,
                                     at::kUInt64, at::kHalf,         at::kBFloat16,     at::kFloat,
                                     at::kDouble, at::kComplexFloat, at::kComplexDouble};
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::XLA);

struct Context {
  graph::Storage storage;
  Growth growth;
};

void delete_storage(void* context) { delete static_cast<Context*>(context); }

class Allocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    graph::Runtime& runtime = graph::Runtime::get();
    graph::Tape& tape = runtime.tape();
    with_torch_errors([&] { runtime.client().memory().check_size(static_cast<int64_t>(bytes)); });
    const uintptr_t address = bytes == 0 ? 0 : next_address_.fetch_add((bytes + 127) / 64 * 64);
    return {reinterpret_cast<void*>(address),  // NOLINT(performance-no-int-to-ptr)
            new Context{{static_cast<int64_t>(bytes), tape}}, &delete_storage, xla_device()};
  }

  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {
    TORCH_CHECK(false, "xla memory cannot be copied by address: use Tensor.clone()");
  }

 private:
  // Above any address that a process can map.
  std::atomic<uintptr_t> next_address_ = uintptr_t{1} << 60;
};

Context& context_of(const c10::DataPtr& pointer) {
  auto* context = pointer.cast_context<Context>(&delete_storage);
  TORCH_CHECK(context != nullptr,
              "this xla storage was made from an address, as by slicing a storage, which the xla "
              "device does not support: slice a tensor instead");
  return *context;
}

c10::ScalarType checked_options(std::optional<c10::ScalarType> dtype,
                                std::optional<c10::Layout> layout, std::optional<bool> pinned) {
  TORCH_CHECK(layout.value_or(at::kStrided) == at::kStrided, "xla tensors must be strided");
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  check_supported(to_dtype(c10::dtype_or_default(dtype)));
  return c10::dtype_or_default(dtype);
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                 std::optional<bool> pinned, std::optional<c10::MemoryFormat> format) {
  const DeviceScope scope(checked_index(device.value_or(xla_device())));
  return at::detail::empty_generic(sizes, &immortal<Allocator>(), kKeys,
                                   checked_options(dtype, layout, pinned), format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> layout,
                         std::optional<c10::Device> device, std::optional<bool> pinned) {
  const DeviceScope scope(checked_index(device.value_or(xla_device())));
  return at::detail::empty_strided_generic(sizes, strides, &immortal<Allocator>(), kKeys,
                                           checked_options(dtype, layout, pinned));
}

// Autograd's stand-in for a tensor of zeros, which no kernel ever sees.
at::Tensor zero_tensor(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                       std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                       std::optional<bool> pinned) {
  const DeviceScope scope(checked_index(device.value_or(xla_device())));
  return at::detail::empty_generic(sizes, &immortal<Allocator>(),
                                   kKeys.add(c10::DispatchKey::ZeroTensor),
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

DType to_dtype(c10::ScalarType type) {
  const auto* found = std::ranges::find(kScalarTypes, type);
  TORCH_CHECK_TYPE(found != kScalarTypes.end(), "the xla device does not support dtype ", type);
  return static_cast<DType>(found - kScalarTypes.begin());
}

void check_supported(DType dtype) {
  const graph::Runtime& runtime = graph::Runtime::get();
  TORCH_CHECK_TYPE(!runtime.lacks(dtype), "the xla device does not support dtype ", name_of(dtype),
                   " on platform '", runtime.client().platform(), "'");
}

c10::ScalarType to_scalar_type(DType dtype) { return kScalarTypes.at(static_cast<size_t>(dtype)); }

graph::Geometry geometry_of(const at::Tensor& tensor) {
  return {to_dtype(tensor.scalar_type()), tensor.sizes().vec(), tensor.strides().vec()};
}

void append_geometry(Words& key, const at::Tensor& tensor) {
  key.push_back(static_cast<int64_t>(tensor.scalar_type()) << 2 | (tensor.is_conj() ? 2 : 0) |
                (tensor.is_neg() ? 1 : 0));
  const c10::IntArrayRef sizes = tensor.sizes();
  const c10::IntArrayRef strides = tensor.strides();
  append_list(key, sizes);
  int64_t span = 1;
  for (size_t i = 0; i < sizes.size(); ++i) span += (sizes[i] - 1) * strides[i];
  // The stride of an axis of size one only ranks it among the others. A batch of one that is cut
  // from a growing tensor has a new one each time, which must not cost a compilation.
  for (size_t i = 0; i < sizes.size(); ++i) {
    key.push_back(sizes[i] == 1 ? std::min(strides[i], span) : strides[i]);
  }
}

graph::Storage& storage_in(const c10::Storage& storage) {
  return context_of(storage.data_ptr()).storage;
}

Growth& growth_of(const at::Tensor& tensor) {
  return context_of(tensor.storage().data_ptr()).growth;
}

graph::Storage& storage_of(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_xla(), "expected an xla tensor, got one on ", tensor.device());
  return storage_in(tensor.storage());
}

graph::Place place_in(const c10::Storage& storage, int64_t offset, const graph::Geometry& view) {
  graph::Storage& contents = storage_in(storage);
  const int64_t end = offset * size_of(view.dtype) + view.extent;
  TORCH_CHECK(end <= contents.bytes(), "an xla tensor of sizes ", c10::IntArrayRef(view.sizes),
              " needs ", end, " bytes of storage, but its storage has ", contents.bytes());
  return {&contents, offset};
}

graph::Place place_of(const at::Tensor& tensor, const graph::Geometry& view) {
  return place_in(tensor.storage(), tensor.storage_offset(), view);
}

c10::Storage new_storage(int64_t bytes) {
  return c10::make_intrusive<c10::StorageImpl>(c10::StorageImpl::use_byte_size_t(), bytes,
                                               &immortal<Allocator>(), true);
}

at::Tensor tensor_over(c10::Storage storage, const graph::Geometry& geometry) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), kKeys, c10::scalarTypeToTypeMeta(to_scalar_type(geometry.dtype)));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(geometry.sizes),
                                                      c10::IntArrayRef(geometry.strides));
  return tensor;
}

at::Tensor new_tensor(const graph::Geometry& geometry) {
  return tensor_over(new_storage(geometry.extent), geometry);
}

void set_geometry(const at::Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  at::detail::check_size_nonnegative(sizes);
  const size_t needed =
      at::detail::computeStorageNbytes(sizes, strides, tensor.itemsize(), tensor.storage_offset());
  const c10::Storage& storage = tensor.storage();
  if (needed > storage.nbytes()) {
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    const DeviceScope scope = on_device_of(tensor);
    c10::DataPtr larger = immortal<Allocator>().allocate(needed);
    graph::Runtime::get().tape().share(context_of(larger).storage, storage_of(tensor));
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(needed);
  }
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
}

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  c10::SetAllocator(c10::DeviceType::XLA, &immortal<Allocator>());
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  library.impl("_efficientzerotensor", TORCH_FN(zero_tensor));
  library.impl("record_stream", TORCH_FN(record_stream));
  library.impl("resize_", TORCH_FN(resize));
  library.impl("set_", TORCH_FN(set_empty));
  library.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
}

}  // namespace torch_pjrt::device
