// Matmul of matrices and vectors.
#include <algorithm>

#include "base/text.h"
#include "cpu/kernels.h"
#include "ops/factor.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

// XLA's own product adds the terms of a thin one one by one, so that a long sum drifts, and stops
// growing at 2^24 terms.
bool is_thin(const Factor& a, const Factor& b) {
  return std::min(a.side(), b.side()) < cpu::kSmallestWideSide;
}

bool suits_kernel(const Factor& a, const Factor& b) {
  constexpr int64_t kShortestThin = 64;
  const DType dtype = a.matrices.dtype();
  return a.matrices.builder().target.cpu_kernels && math_type_of(dtype) == DType::kF32 &&
         (b.matrices.dtype() == dtype || b.matrices.dtype() == DType::kI8) &&
         a.matrices.numel() != 0 && b.matrices.numel() != 0 &&
         (!is_thin(a, b) || a.depth() >= kShortestThin);
}

// `bias` is absent, or has a number for each column.
Op by_kernel(const cpu::Kernel& kernel, Factor a, Factor b, Op bias, DType dtype) {
  const bool thin = is_thin(a, b);
  for (Factor* each : {&a, &b}) {
    if (thin && each->side() < 16) *each = each->in_rows();
  }
  Ops operands = {a.stacked(), b.stacked()};
  if (bias) operands.push_back(bias);
  const Type result{dtype, {product(a.batch()), a.side(), b.side()}};
  const Dims config = {a.is_transposed() ? 1 : 0, b.is_transposed() ? 0 : 1};
  return reshape(kernel.lower(operands, config, {result})[0],
                 joined(a.batch(), {a.side(), b.side()}));
}

// An argument as it lies in memory. The transposition cancels the one that reading the view made.
Factor factor_at(Call& call, int position, int64_t summed_axis) {
  const Op x = call.tensor(position);
  if (x.rank() == 1) return {keep_axes(x, {0}), 1};
  if (!call.operand(position).column_major) return {x, x.rank() + summed_axis};
  return {transposed(x), x.rank() - 3 - summed_axis};
}

// The product of the arguments at `first` and after it: batches, matrices or vectors.
Op matmul_at(Call& call, int first, bool may_round, Op bias = {}) {
  const Op result =
      multiply(factor_at(call, first, -1), factor_at(call, first + 1, -2), may_round, bias);
  if (call.type_of(first + 1).rank() != 1) return result;
  const Type& left = call.type_of(first);
  return reshape(result, pick(left.dims, range(0, left.rank() - 1)));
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

Op add_matmul_to_self(Call& call) {
  const Type& self = call.type_of("self");
  const bool is_bias =
      self.rank() == 1 && call.result().rank() > 1 && self.dims[0] == call.result().dims.back() &&
      call.tensor("alpha").known_integer() == 1 && call.tensor("beta").known_integer() == 1;
  return is_bias ? matmul_at(call, 1, true, call.tensor("self"))
                 : add_to_self(call, matmul_at(call, 1, false));
}

// The weights are int8, with a row and a scale for each output.
Op multiply_by_quantized(Call& call) {
  const Factor x{call.tensor("self"), 1};
  Factor weights{call.tensor(1), 1};
  if (!suits_kernel(x, weights)) weights.matrices = convert(weights.matrices, x.matrices.dtype());
  return multiply(x, weights) * call.tensor(2, DType::kF32);
}

// The CPU's kernel crashes unless the depth is a multiple of its vectors' width.
std::vector<Type> quantized_product_type(const Signature& call) {
  const Type& x = call.type_of(0);
  const Type& weights = call.type_of(1);
  const Type& scales = call.type_of(2);
  if (math_type_of(x.dtype) != DType::kF32 || x.rank() != 2 || weights.dtype != DType::kI8 ||
      weights.rank() != 2 || weights.dims[1] != x.dims[1] ||
      scales != Type{x.dtype, {weights.dims[0]}}) {
    throw std::invalid_argument(
        str_cat("expected [m, k] of float32 or a half type, [n, k] of int8, and [n] of the first "
                "one's type, got ",
                name_of(x), ", ", name_of(weights), " and ", name_of(scales)));
  }
  return {{x.dtype, {x.dims[0], weights.dims[0]}}};
}

Op multiply_integers(Call& call) {
  const Factor a = factor_at(call, 0, -1);
  const Factor b = factor_at(call, 1, -2);
  if (call.builder().target.cpu_kernels && a.matrices.dtype() == DType::kI8 && a.depth() != 0)
    return by_kernel(cpu::kAtenMatmul, a, b, {}, DType::kI32);
  return multiply({convert(a.matrices, DType::kI32), a.axis},
                  {convert(b.matrices, DType::kI32), b.axis});
}

}  // namespace

Op multiply(const Factor& a, const Factor& b, bool may_round, Op bias) {
  constexpr int64_t kShortestTree = int64_t{1} << 14;
  const hlo::Target& target = a.matrices.builder().target;
  const DType dtype = a.matrices.dtype();
  if (target.partitions != 0) return multiply_unmerged(a, b, may_round, bias);
  if (suits_kernel(a, b)) {
    if (!may_round || dtype != DType::kBF16)
      return by_kernel(cpu::kMatmul, a, b, bias, DType::kF32);
    const bool is_for_amx = target.has_amx && !is_thin(a, b) && (!bias || a.batch().empty());
    return by_kernel(is_for_amx ? cpu::kAtenMatmul : cpu::kMatmul, a, b, bias, dtype);
  }
  Op sums;
  if (target.is_xla_cpu && is_inexact(dtype) && dtype == b.matrices.dtype() && is_thin(a, b) &&
      a.depth() >= kShortestTree) {
    const auto terms = [&](const Factor& factor, int64_t new_axis) {
      return keep_axes(convert(factor.in_rows().stacked(), math_type_of(dtype)), {new_axis});
    };
    sums = reshape(sum_of(terms(a, 2) * terms(b, 1), {3}), joined(a.batch(), {a.side(), b.side()}));
  } else {
    // An accelerator's kernel takes a bias with it only if that has the type of its result.
    sums = dot_general(a.matrices, b.matrices, {a.axis}, {b.axis}, range(0, a.matrices.rank() - 2),
                       may_round && target.is_accelerator);
  }
  return bias ? sums + convert(bias, sums.dtype()) : sums;
}

Op matmul_along(Op a, int64_t a_axis, Op b, int64_t b_axis, Op bias) {
  return multiply({a, a_axis}, {b, b_axis}, false, bias);
}

void add_matmul(Table& table) {
  const Traits complex{.complex = true, .contracts = true};
  table.add("mm bmm mv dot", [](Call& call) { return matmul_at(call, 0, true); }, complex);
  table.add("addmm baddbmm addmv", add_matmul_to_self, complex);
  table.add(
      "addbmm",
      [](Call& call) {
        return add_to_self(call, dot_general(call.tensor(1), call.tensor(2), {0, 2}, {0, 1}));
      },
      complex);
  table.add("addr", add_outer_product, complex);
  table.add("_weight_int8pack_mm", multiply_by_quantized,
            {.contracts = true, .result_types = quantized_product_type});
  table.add("_int_mm", multiply_integers, {.contracts = true});
}

}  // namespace torch_pjrt::ops
