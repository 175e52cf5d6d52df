// Building blocks that several families of lowerings use.
#pragma once

#include "ops/call.h"

namespace torch_pjrt::ops {

// An operand of a pointwise op, promoted and ready for arithmetic.
Op promoted(Call& call, Name name);
// The same for an op that turns integers into floats.
Op promoted_to_float(Call& call, Name name);

// alpha * x, without the work where alpha is the constant one.
Op scaled(Call& call, Name alpha, Op x);
Op sigmoid(Op x);
// Reductions, by a tuned kernel where there is one.
Op sum_of(Op x, const Dims& axes);
Op max_of(Op x, const Dims& axes);
Op mean_of(Op x, const Dims& axes);
Op at_least_1d(Op x);
// A vector laid along one axis of `rank`, for broadcasting.
Op along(Op vector, int64_t axis, int64_t rank);
// Each element's position along an axis.
Op positions(hlo::Builder& builder, const Dims& dims, int64_t axis, DType dtype = DType::kI64);
// Index arrays of one shape, stacked as hlo::gather and hlo::scatter take them.
Op coordinates(const Ops& indices);
// The coordinates of torch.gather and torch.scatter: `indices` along `axis`, else their own.
Op coordinates_along(Op indices, int64_t axis);

}  // namespace torch_pjrt::ops
