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
// Interpolates from the nearer end, so that a weight of one gives exactly `end`.
Op lerp(Op start, Op end, Op weight);
// Whether a tuned kernel may take this array.
bool is_for_kernels(Op x);
// Whether `x` is made of an array that has the second axis last, and the order of that one's axes.
bool has_channels_last(Op x);
Dims channels_last_order(int64_t rank);
// Batches of matrices, multiplied along one of the last two axes of each, plus any bias for each
// column.
Op matmul_along(Op a, int64_t a_axis, Op b, int64_t b_axis, Op bias = {});
Op transposed(Op matrices);
// Reductions, by a tuned kernel where there is one.
Op sum_of(Op x, const Dims& axes);
Op max_of(Op x, const Dims& axes);
Op mean_of(Op x, const Dims& axes);
Op any_of(Op flags);
Op norm_of(Op x, const Dims& axes, double order);

// Each element combined with all before it along `axis`.
Op scan(Op x, Op identity, int64_t axis, const hlo::Combine& combine);
Op running_sum(Op x, int64_t axis);
Op running_product(Op x, int64_t axis);

// Both work along the last axis, and give the values and their positions.
Ops sorted_with_positions(Op x, bool descending);
Ops first_in_order(Op x, int64_t count, bool descending);
// Where each of `wanted` belongs in its row of `sorted`, or in its only row.
Op insertion_points(Op sorted, Op wanted, bool after_equals);

// `dims` with `sizes` in the place of one axis.
Dims replaced(Dims dims, int64_t axis, const Dims& sizes);
Op at_least_1d(Op x);
Op with_last_axis(Op x);
// A vector laid along one axis of `rank`, for broadcasting.
Op along(Op vector, int64_t axis, int64_t rank);

// The float32 numbers in [0, 1) that a call with this key draws at these uint64 places.
Op uniform_at(Op key, Op places);

// Each element's position along an axis.
Op positions(hlo::Builder& builder, const Dims& dims, int64_t axis, DType dtype = DType::kI64);
// Each element's position among the axes from `first` on, which is what max pooling reports.
Op plane_positions(hlo::Builder& builder, const Dims& dims, int64_t first);
// Of two pairs of a value and its position: the larger, else the last NaN, else the earlier.
Ops pooled_maximum(const Ops& pair);

Op from_either_end(Op indices, int64_t size);
// Index arrays of one shape, stacked as hlo::gather and hlo::scatter take them.
Op coordinates(const Ops& indices);
// The coordinates of torch.gather and torch.scatter: `indices` along `axis`, else their own.
Op coordinates_along(Op indices, int64_t axis);
// torch.index_select and its reverse. The indices are a vector, and in range.
Op taken_along(Op x, int64_t axis, Op indices);
Op scattered_along(Op x, int64_t axis, Op indices, Op updates, const hlo::Combine& combine);
// Row targets[i] of `x`, if it is in range, gains row origins[i] of `source`, or else row i, times
// any weights[i].
Op with_rows_added(Op x, Op targets, Op source, Op origins = {}, Op weights = {});
inline Op overwrite(Op /*old*/, Op fresh) { return fresh; }

}  // namespace torch_pjrt::ops
