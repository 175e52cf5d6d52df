#include "tensor/resize.h"

#include <ATen/ATen.h>

#include "runtime/runtime.h"
#include "tensor/tensor.h"

namespace torch_pjrt::tensor {

void resize_storage(const c10::Storage& storage, int64_t bytes) {
  TORCH_CHECK(bytes >= 0, "resize_: expected a size of at least 0, got ", bytes);
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const DeviceScope scope(storage.device().index());
  const c10::Storage resized = new_storage(bytes);
  if (bytes >= storage_in(storage).bytes()) {
    runtime::Runtime::get().tape().share(storage_in(resized), storage_in(storage));
  } else if (bytes > 0) {
    const auto kept = ir::Geometry::contiguous({DType::kU8, {bytes}});
    tensor_over(resized, kept).copy_(tensor_over(storage, kept));
  }
  storage.set_data_ptr_noswap(resized.set_data_ptr({}));
  storage.set_nbytes(bytes);
}

}  // namespace torch_pjrt::tensor
