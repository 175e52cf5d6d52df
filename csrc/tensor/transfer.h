// Copies between the host and the device. Neither direction needs a program: strides and dtypes
// are dealt with on the host.
#pragma once

#include <ATen/core/Tensor.h>

namespace torch_pjrt::tensor {

// A copy on the CPU, with the same sizes, strides and dtype.
at::Tensor to_host(const at::Tensor& tensor);
// A copy on the current device, likewise.
at::Tensor to_device(const at::Tensor& host);

// torch.load fills a storage with bytes before it knows their dtype. This stores them again as
// the tensor's, so that programs need not reinterpret them on every step.
void give_bytes_a_dtype(const at::Tensor& tensor);

// As `to.copy_(host)`.
void write_from_host(const at::Tensor& to, const at::Tensor& host);

}  // namespace torch_pjrt::tensor
