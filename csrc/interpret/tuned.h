// Calling the tuned kernels on the interpreter's tensors, and on ATen's threads.
#pragma once

#include "cpu/kernels.h"
#include "interpret/own_kernels.h"

namespace torch_pjrt::interpret {

// `whole` is the op, if nothing but this kernel computes its results. The call may then be repeated
// without the op's own function (interpret/direct_call.h).
void run_kernel(const cpu::Kernel& kernel, c10::ArrayRef<cpu::Array> operands,
                c10::ArrayRef<cpu::Array> results, c10::IntArrayRef config,
                const OwnCall* whole = nullptr);
// The tensors must be contiguous, unless the kernel takes strides.
void run_on_tensors(const cpu::Kernel& kernel, at::TensorList operands, at::TensorList results,
                    c10::IntArrayRef config, const OwnCall* whole = nullptr);

// Whether the tuned kernels are on, and no argument is empty or lazily negated.
bool allows_kernels(const OwnCall& call);
// Also whether all the operands and results are float32.
bool suits_float32_kernels(const OwnCall& call);

// Where a kernel writes a result: that tensor, if it is contiguous and of `dtype`, or else one that
// finish() copies into it.
struct KernelResult {
  KernelResult(at::Tensor wanted, at::ScalarType dtype);
  void finish() const;

  at::Tensor wanted;
  at::Tensor written;
};

}  // namespace torch_pjrt::interpret
