#include "tensor/tensor.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <array>
#include <atomic>

#include "base/process.h"
#include "runtime/runtime.h"
#include "tensor/errors.h"
#include "tensor/guard.h"

namespace torch_pjrt::tensor {
namespace {

constexpr std::array kScalarTypes = {at::kBool,   at::kChar,         at::kShort,        at::kInt,
                                     at::kLong,   at::kByte,         at::kUInt16,       at::kUInt32,
                                     at::kUInt64, at::kHalf,         at::kBFloat16,     at::kFloat,
                                     at::kDouble, at::kComplexFloat, at::kComplexDouble};

struct StorageContext {
  trace::Storage storage;
  GrowingSequence sequence;
};

void delete_storage(void* context) { delete static_cast<StorageContext*>(context); }

class Allocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    runtime::Runtime& runtime = runtime::Runtime::get();
    trace::Tape& tape = runtime.tape();
    with_torch_errors([&] { runtime.client().memory().check_size(static_cast<int64_t>(bytes)); });
    const uintptr_t address = bytes == 0 ? 0 : next_address_.fetch_add((bytes + 127) / 64 * 64);
    return {reinterpret_cast<void*>(address),  // NOLINT(performance-no-int-to-ptr)
            new StorageContext{{static_cast<int64_t>(bytes), tape}}, &delete_storage, xla_device()};
  }

  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {
    TORCH_CHECK(false, "xla memory cannot be copied by address: use Tensor.clone()");
  }

 private:
  // Above any address that a process can map.
  std::atomic<uintptr_t> next_address_ = uintptr_t{1} << 60;
};

StorageContext& context_of(const c10::DataPtr& pointer) {
  auto* context = pointer.cast_context<StorageContext>(&delete_storage);
  TORCH_CHECK(context != nullptr,
              "this xla storage was made from an address, as by slicing a storage, which the xla "
              "device does not support: slice a tensor instead");
  return *context;
}

}  // namespace

c10::Allocator* allocator() {
  static const NoDestructor<Allocator> only;
  return &*only;
}

DType to_dtype(c10::ScalarType type) {
  const auto* found = std::ranges::find(kScalarTypes, type);
  TORCH_CHECK_TYPE(found != kScalarTypes.end(), "the xla device does not support dtype ", type);
  return static_cast<DType>(found - kScalarTypes.begin());
}

void check_supported(DType dtype) {
  const runtime::Runtime& runtime = runtime::Runtime::get();
  TORCH_CHECK_TYPE(!runtime.lacks(dtype), "the xla device does not support dtype ", name_of(dtype),
                   " on platform '", runtime.client().platform(), "'");
}

c10::ScalarType to_scalar_type(DType dtype) { return kScalarTypes.at(static_cast<size_t>(dtype)); }

ir::Geometry geometry_of(const at::Tensor& tensor) {
  return {to_dtype(tensor.scalar_type()), tensor.sizes().vec(), tensor.strides().vec()};
}

void append_geometry(CacheKey& key, const at::Tensor& tensor) {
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

trace::Storage& storage_in(const c10::Storage& storage) {
  return context_of(storage.data_ptr()).storage;
}

GrowingSequence& sequence_of(const at::Tensor& tensor) {
  return context_of(tensor.storage().data_ptr()).sequence;
}

trace::Storage& storage_of(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_xla(), "expected an xla tensor, got one on ", tensor.device());
  return storage_in(tensor.storage());
}

trace::Place place_in(const c10::Storage& storage, int64_t offset, const ir::Geometry& view) {
  trace::Storage& contents = storage_in(storage);
  const int64_t end = offset * size_of(view.dtype) + view.extent;
  TORCH_CHECK(end <= contents.bytes(), "an xla tensor of sizes ", c10::IntArrayRef(view.sizes),
              " needs ", end, " bytes of storage, but its storage has ", contents.bytes());
  return {&contents, offset};
}

trace::Place place_of(const at::Tensor& tensor, const ir::Geometry& view) {
  return place_in(tensor.storage(), tensor.storage_offset(), view);
}

c10::Storage new_storage(int64_t bytes) {
  return c10::make_intrusive<c10::StorageImpl>(c10::StorageImpl::use_byte_size_t(), bytes,
                                               allocator(), true);
}

at::Tensor tensor_over(c10::Storage storage, const ir::Geometry& geometry) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), kXlaKeys, c10::scalarTypeToTypeMeta(to_scalar_type(geometry.dtype)));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(geometry.sizes),
                                                      c10::IntArrayRef(geometry.strides));
  return tensor;
}

at::Tensor new_tensor(const ir::Geometry& geometry) {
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
    c10::DataPtr larger = allocator()->allocate(needed);
    runtime::Runtime::get().tape().share(context_of(larger).storage, storage_of(tensor));
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(needed);
  }
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
}

}  // namespace torch_pjrt::tensor
