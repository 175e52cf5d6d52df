// What the kernels that call ATen share. They share their work out over XLA's threads, and hold
// ATen to one thread on each, so that OpenMP's pool does not compete with XLA's.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include "cpu/kernel.h"

namespace torch_pjrt::cpu {

at::Tensor float_tensor(const Array& array);
// Part `part` of `parts` nearly equal ones along `axis`.
at::Tensor part_of(const at::Tensor& whole, int64_t axis, int64_t part, int64_t parts);
void for_each_part(const KernelCall& call, int64_t parts, c10::function_ref<void(int64_t)> work);

}  // namespace torch_pjrt::cpu
