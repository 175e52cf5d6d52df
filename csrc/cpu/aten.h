// What the kernels that call ATen share. They share their work out over XLA's threads, and hold
// ATen to one thread on each, so that OpenMP's pool does not compete with XLA's.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include "cpu/kernel.h"

namespace torch_pjrt::cpu {

// While it lives, ATen uses no thread but this one, which may be the user's or the interpreter's.
class OneThread {
 public:
  OneThread();
  OneThread(const OneThread&) = delete;
  OneThread& operator=(const OneThread&) = delete;
  ~OneThread();

 private:
  int openmp_;
  int mkl_ = 0;
};

// Ends the team of threads that OpenMP keeps for this one. While all teams together have more
// threads than there are cores, each sleeps between ops, and waking costs more than a small op.
void release_openmp_threads();

at::Tensor tensor_of(const Array& array);
// Part `part` of `parts` nearly equal ones along `axis`.
at::Tensor part_of(const at::Tensor& whole, int64_t axis, int64_t part, int64_t parts);
void for_each_part(const KernelCall& call, int64_t parts, c10::function_ref<void(int64_t)> work);

}  // namespace torch_pjrt::cpu
