#pragma once

#include <c10/core/Storage.h>

namespace torch_pjrt::tensor {

// Keeps the bytes that still fit. The tensors over the storage keep their geometry.
void resize_storage(const c10::Storage& storage, int64_t bytes);

}  // namespace torch_pjrt::tensor
