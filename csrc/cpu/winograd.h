// Convolutions with 3x3 weights and no stride, by Winograd's F(2x2, 3x3) as Lavin and Gray describe
// it: 16 multiplications for each tile of four pixels, where patches take 36.
//
// Each function returns false, for the caller to do the work, if the convolution is of another
// kind, is too small to gain, is masked, or has a result that is not finite: these sums would turn
// infinity to NaN.
#pragma once

#include "cpu/kernel.h"

namespace torch_pjrt::cpu::winograd {

// The operands and the configuration are those of the kernels in convolution.cpp.
bool forward(const KernelCall& call);
bool input_gradient(const KernelCall& call);
bool weight_gradient(const KernelCall& call);

}  // namespace torch_pjrt::cpu::winograd
