#pragma once

#include "hlo/builder.h"

namespace torch_pjrt::hlo {

Op full(Builder& builder, const Type& type, double value);
Dims broadcast_dims(const Dims& a, const Dims& b);
// Axis i of `x` becomes axis `axes[i]` of the result.
Op broadcast_in_dim(Op x, const Dims& dims, const Dims& axes);
Op broadcast_to(Op x, const Dims& dims);

}  // namespace torch_pjrt::hlo
