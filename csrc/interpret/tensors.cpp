#include "interpret/tensors.h"

#include <ATen/ATen.h>

#include "tensor/tensor.h"

namespace torch_pjrt::interpret {
namespace {

at::Tensor borrow(std::byte* data, int64_t bytes, const ir::Geometry& view,
                  c10::IntArrayRef strides) {
  auto storage = c10::make_intrusive<c10::StorageImpl>(
      c10::StorageImpl::use_byte_size_t(), bytes, c10::DataPtr(data, at::kCPU), nullptr, false);
  at::Tensor made = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(tensor::to_scalar_type(view.dtype)));
  made.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(view.sizes), strides);
  return made;
}

bool can_be_taken(const at::Tensor& made, const ir::Geometry& result) {
  if (!result.dense || made.use_count() != 1 || made.storage().use_count() != 1 ||
      made.storage().data_ptr().get_context() == nullptr || made.storage_offset() != 0 ||
      static_cast<int64_t>(made.storage().nbytes()) != result.extent || made.is_conj() ||
      made.is_neg() || made.scalar_type() != tensor::to_scalar_type(result.dtype) ||
      made.sizes() != c10::IntArrayRef(result.sizes)) {
    return false;
  }
  for (int64_t i = 0; i < made.dim(); ++i) {
    if (result.sizes[i] != 1 && made.stride(i) != result.strides[i]) return false;
  }
  return true;
}

}  // namespace

at::Tensor tensor_at(std::byte* data, const ir::Geometry& view) {
  return borrow(data, view.extent, view, view.strides);
}

at::Tensor stored_tensor_at(std::byte* data, const ir::Geometry& result) {
  return result.dense ? tensor_at(data, result)
                      : borrow(data, result.stored.bytes(), result, result.stored_strides());
}

void set_result(ir::Evaluation& call, size_t result, const at::Tensor& made) {
  const ir::Geometry& wanted = call.result_geometries[result];
  if (call.results[result] || !can_be_taken(made, wanted)) {
    result_tensor(call, result).copy_(made.reshape(wanted.sizes));
    return;
  }
  c10::DataPtr memory = made.storage().set_data_ptr({});
  void* data = memory.get();
  call.results[result] = {data, memory.move_context()};
}

}  // namespace torch_pjrt::interpret
