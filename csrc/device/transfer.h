// Copies between the host and the device. Neither direction needs a program: strides and dtypes
// are dealt with on the host.
#pragma once

#include <ATen/core/Tensor.h>

namespace torch_pjrt::device {

// Both keep sizes, strides and dtype. The second gives a tensor on the current device.
at::Tensor to_host(const at::Tensor& tensor);
at::Tensor to_device(const at::Tensor& host);

// As `to.copy_(host)`.
void write_from_host(const at::Tensor& to, const at::Tensor& host);

}  // namespace torch_pjrt::device
