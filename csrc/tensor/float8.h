// A float8 tensor is bytes on the device. It can be moved, viewed and converted there, and any
// other op on it runs on the CPU.
#pragma once

#include <ATen/core/Tensor.h>

namespace torch_pjrt::tensor {

inline bool is_float8(const at::Tensor& tensor) { return c10::isFloat8Type(tensor.scalar_type()); }

// The same memory, with another dtype of one byte. Autograd does not see it.
at::Tensor retyped(const at::Tensor& tensor, c10::ScalarType dtype);

// Both are in ordinary ops, over tables that the CPU's own conversions fill.
at::Tensor decode_float8(const at::Tensor& tensor);
at::Tensor float8_bytes_for(const at::Tensor& values, c10::ScalarType dtype);

}  // namespace torch_pjrt::tensor
