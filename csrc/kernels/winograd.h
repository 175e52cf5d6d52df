// Convolutions with 3x3 weights and no stride, by Winograd's F(2x2, 3x3) as Lavin and Gray describe
// it: 16 multiplications for each tile of four pixels, where patches take 36.
//
// Each function returns false, for the caller to do the work, if the convolution is of another
// kind, is too small to gain, is masked, or has a result that is not finite: these sums would turn
// infinity to NaN.
#pragma once

#include "pjrt/ffi.h"

namespace torch_pjrt::kernels::winograd {

// The operands and the configuration are those of the kernels in convolution.cpp.
bool forward(const pjrt::HostCall& call);
bool input_gradient(const pjrt::HostCall& call);
bool weight_gradient(const pjrt::HostCall& call);

}  // namespace torch_pjrt::kernels::winograd
