#pragma once

#include "ops/common.h"

namespace torch_pjrt::ops {

// Matrices, and the axis of them that is summed over.
struct Factor {
  bool is_transposed() const { return axis == matrices.rank() - 2; }
  int64_t depth() const { return matrices.dim(axis); }
  int64_t side() const { return matrices.dim(is_transposed() ? -1 : -2); }
  Dims batch() const { return pick(matrices.dims(), range(0, matrices.rank() - 2)); }
  Op stacked() const {
    return reshape(matrices, {product(batch()), matrices.dim(-2), matrices.dim(-1)});
  }
  // With the summed axis last.
  Factor in_rows() const {
    return {is_transposed() ? transposed(matrices) : matrices, matrices.rank() - 1};
  }

  Op matrices;
  int64_t axis;
};

// In the type of its sums, unless `may_round` and a kernel can round them to the factors' type.
// `bias` is absent, or has a number for each column.
Op multiply(const Factor& a, const Factor& b, bool may_round = false, Op bias = {});
// What that does for a partitioned target.
Op multiply_unmerged(const Factor& a, const Factor& b, bool may_round, Op bias);

}  // namespace torch_pjrt::ops
