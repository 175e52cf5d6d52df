// Matmul of matrices and vectors.
#include <algorithm>

#include "cpu/kernels.h"
#include "ops/common.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

// With fewer rows or columns it is nearly a product with a vector. XLA adds the terms of those one
// by one, so that a long sum drifts, and stops growing at 2^24 terms.
constexpr int64_t kSmallestWideSide = 4;

// Matrices, and the axis of them that is summed over.
struct Factor {
  bool is_transposed() const { return axis == matrices.rank() - 2; }
  int64_t depth() const { return matrices.dim(axis); }
  int64_t side() const { return matrices.dim(is_transposed() ? -1 : -2); }
  Dims batch() const { return pick(matrices.dims(), range(0, matrices.rank() - 2)); }
  // As [batch, side, depth].
  Op in_rows() const { return stacked(is_transposed() ? transposed(matrices) : matrices); }
  Op as_given() const { return stacked(matrices); }
  Op stacked(Op x) const {
    return convert(reshape(x, {product(batch()), x.dim(-2), x.dim(-1)}), math_type_of(x.dtype()));
  }

  Op matrices;
  int64_t axis;
};

// Gives [batch, thin's side, wide's side].
Op thin_matmul(const Factor& thin, const Factor& wide) {
  const bool stays_transposed = wide.is_transposed() && wide.side() >= 16;
  const Type result{DType::kF32, {product(thin.batch()), thin.side(), wide.side()}};
  return cpu::kThinMatmul.lower(
      {thin.in_rows(), stays_transposed ? wide.as_given() : wide.in_rows()},
      {stays_transposed ? 1 : 0}, {result})[0];
}

// Absent where XLA's own product serves.
Op batched_matmul(const Factor& a, const Factor& b) {
  constexpr int64_t kShortestTuned = 64;
  constexpr int64_t kShortestTree = int64_t{1} << 14;
  const hlo::Builder& builder = a.matrices.builder();
  const DType dtype = a.matrices.dtype();
  if (dtype != b.matrices.dtype() || a.matrices.numel() == 0 || b.matrices.numel() == 0) return {};
  if (std::min(a.side(), b.side()) >= kSmallestWideSide) {
    if (!is_for_kernels(a.matrices)) return {};
    const Type result{DType::kF32, {product(a.batch()), a.side(), b.side()}};
    const Dims config = {a.is_transposed() ? 1 : 0, b.is_transposed() ? 0 : 1};
    return cpu::kMatmul.lower({a.as_given(), b.as_given()}, config, {result})[0];
  }
  if (builder.target.cpu_kernels && math_type_of(dtype) == DType::kF32 &&
      a.depth() >= kShortestTuned)
    return a.side() <= b.side() ? thin_matmul(a, b) : transposed(thin_matmul(b, a));
  if (!builder.target.is_xla_cpu || !is_inexact(dtype) || a.depth() < kShortestTree) return {};
  return sum_of(keep_axes(a.in_rows(), {2}) * keep_axes(b.in_rows(), {1}), {3});
}

// The product of the arguments at `first` and after it: batches, matrices or vectors.
Op matmul_at(Call& call, int first) {
  const Op a = call.tensor(first);
  const Op b = call.tensor(first + 1);
  // This transposition cancels the one that reading the view made.
  const bool transposes_a = a.rank() > 1 && call.operand(first).column_major;
  if (b.rank() == 1) {
    const Op matrix = a.rank() == 1 ? keep_axes(a, {0}) : a;
    return reshape(matmul_along(transposes_a ? transposed(a) : matrix, transposes_a ? 0 : 1,
                                keep_axes(b, {0}), 1),
                   pick(a.dims(), range(0, a.rank() - 1)));
  }
  const bool transposes_b = call.operand(first + 1).column_major;
  return matmul_along(transposes_a ? transposed(a) : a, a.rank() - (transposes_a ? 2 : 1),
                      transposes_b ? transposed(b) : b, b.rank() - (transposes_b ? 1 : 2));
}

// With a beta of zero `self` is ignored, NaN and all.
Op add_to_self(Call& call, Op product) {
  product = scaled(call, "alpha", product);
  const Op self = call.tensor("self", product.dtype());
  if (call.tensor("beta").known_integer() == 1) return product + self;
  const Op beta = call.tensor("beta", product.dtype());
  return select(eq(beta, 0), product, product + beta * self);
}

Op add_outer_product(Call& call) {
  return add_to_self(call, with_last_axis(promoted(call, "vec1")) * promoted(call, "vec2"));
}

}  // namespace

Op matmul_along(Op a, int64_t a_axis, Op b, int64_t b_axis) {
  const Factor left{a, a_axis};
  const Factor right{b, b_axis};
  if (const Op stacked = batched_matmul(left, right))
    return reshape(stacked, joined(left.batch(), {left.side(), right.side()}));
  return dot_general(a, b, {a_axis}, {b_axis}, range(0, a.rank() - 2));
}

void add_matmul(Table& table) {
  const Traits complex{.complex = true, .contracts = true};
  table.add("mm bmm mv dot", [](Call& call) { return matmul_at(call, 0); }, complex);
  table.add(
      "addmm baddbmm addmv", [](Call& call) { return add_to_self(call, matmul_at(call, 1)); },
      complex);
  table.add(
      "addbmm",
      [](Call& call) {
        return add_to_self(call, dot_general(call.tensor(1), call.tensor(2), {0, 2}, {0, 1}));
      },
      complex);
  table.add("addr", add_outer_product, complex);
}

}  // namespace torch_pjrt::ops
