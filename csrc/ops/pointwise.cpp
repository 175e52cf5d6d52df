// Arithmetic, comparison and logic.
#include <cmath>

#include "ops/common.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

using Unary = std::function<Op(Op)>;
using Binary = std::function<Op(Op, Op)>;

Unary named(const char* name) {
  return [name](Op x) { return unary(name, x); };
}

Lower unary_op(const Unary& function) {
  return [function](Call& call) { return function(promoted(call, 0)); };
}

Lower float_op(const Unary& function) {
  return [function](Call& call) { return function(promoted_to_float(call, 0)); };
}

Lower rounding_op(const char* name) {
  return unary_op([name](Op x) { return is_float(x.dtype()) ? unary(name, x) : x; });
}

Lower binary_op(const Binary& function) {
  return [function](Call& call) { return function(promoted(call, 0), promoted(call, 1)); };
}

// Both sides are rounded to `dtype` first, by default the promoted one.
Lower exact_op(const Binary& function, std::optional<DType> dtype = std::nullopt) {
  return [function, dtype](Call& call) {
    const DType common = dtype.value_or(call.common);
    return function(call.tensor(0, common), call.tensor(1, common));
  };
}

Op truncate(Op x) { return is_float(x.dtype()) ? select(x < 0, -floor(-x), floor(x)) : x; }

Op sign(Op x) {
  if (x.dtype() == DType::kBool) return x;
  return convert(x > 0, x.dtype()) - convert(x < 0, x.dtype());
}

// Exact at the powers of the base, where callers tend to round it down.
Op logarithm(Op x, double base) {
  const Op estimate = log(x) / std::log(base);
  const Op whole = unary("stablehlo.round_nearest_even", estimate);
  return select(eq(pow(base, whole), x), whole, estimate);
}

Op divisor(Call& call) {
  const Op value = promoted(call, 1);
  if (!is_inexact(value.dtype())) call.raise_later(eq(value, 0), "ZeroDivisionError");
  return value;
}

// Whether C's remainder has the opposite sign to the one that Python's would have.
Op needs_floor_correction(Op rest, Op b) { return ne(rest, 0) & ne(rest < 0, b < 0); }

Op remainder(Call& call) {
  const Op b = divisor(call);
  const Op rest = promoted(call, 0) % b;
  return select(needs_floor_correction(rest, b), rest + b, rest);
}

Op floor_divide(Call& call) {
  const Op a = promoted(call, 0);
  const Op b = divisor(call);
  const Op rest = a % b;
  const Op correction = convert(needs_floor_correction(rest, b), a.dtype());
  if (!is_float(a.dtype())) return a / b - correction;
  const Op quotient = unary("stablehlo.round_nearest_even", (a - rest) / b - correction);
  return select(eq(b, 0), a / b, select(eq(quotient, 0), a / b * 0, quotient));
}

Op divide(Call& call) {
  const std::string mode = call.text("rounding_mode");
  if (mode == "floor") return floor_divide(call);
  if (mode == "trunc") return truncate(promoted(call, 0) / divisor(call));
  return promoted_to_float(call, 0) / promoted_to_float(call, 1);
}

Op power_by_squaring(Op base, int64_t exponent) {
  if (exponent == 0) return base.builder().real(1, base.dtype());
  if (exponent == 1) return base;
  const Op even = power_by_squaring(base * base, exponent / 2);
  return exponent % 2 == 0 ? even : even * base;
}

Op pow_scalar(Call& call) {
  const Op base = promoted(call, "self");
  const double exponent = call.number("exponent");
  if (!is_inexact(base.dtype())) return power_by_squaring(base, call.integer("exponent"));
  if (exponent == 0.5) return sqrt(base);
  if (exponent == -0.5) return 1 / sqrt(base);
  if (exponent != std::floor(exponent) || exponent < -2 || exponent > 3) return pow(base, exponent);
  const Op power = power_by_squaring(base, static_cast<int64_t>(std::abs(exponent)));
  return exponent < 0 ? 1 / power : power;
}

Op pow_tensor(Call& call) {
  if (!is_inexact(call.common)) throw Unsupported("integer exponents");
  return pow(promoted(call, 0), promoted(call, 1));
}

Op clamp(Call& call) {
  Op x = promoted(call, "self");
  if (call.has("min")) x = maximum(x, promoted(call, "min"));
  return call.has("max") ? minimum(x, promoted(call, "max")) : x;
}

// Interpolates from the nearer end, so that a weight of one gives exactly `end`.
Op lerp(Call& call) {
  const Op start = promoted(call, "self");
  const Op end = promoted(call, "end");
  const Op weight = promoted(call, "weight");
  const Op near_start = abs(weight) < 0.5;
  return select(near_start, start, end) + select(near_start, weight, weight - 1) * (end - start);
}

Op add_product(Call& call, const Binary& combine) {
  return promoted(call, "self") +
         combine(scaled(call, "value", promoted(call, "tensor1")), promoted(call, "tensor2"));
}

Op where(Call& call) {
  return select(call.tensor("condition", DType::kBool), call.tensor("self", call.common),
                call.tensor("other", call.common));
}

Op masked_fill(Call& call) {
  const Op self = call.tensor("self");
  return select(call.tensor("mask"), call.tensor("value", self.dtype()), self);
}

void add_unary(Table& table) {
  const Traits complex{.complex = true};
  table.add("neg", unary_op(std::negate<>()), complex);
  table.add("abs", unary_op(hlo::abs), complex);
  table.add("sign sgn", unary_op(sign));
  table.add("isnan", unary_op(hlo::is_nan), complex);
  table.add("isposinf", float_op([](Op x) { return eq(x, HUGE_VAL); }));
  table.add("isneginf", float_op([](Op x) { return eq(x, -HUGE_VAL); }));
  table.add("bitwise_not", unary_op(std::bit_not<>()));
  table.add("logical_not", [](Call& call) { return ~call.tensor(0, DType::kBool); }, complex);
  table.add("floor", rounding_op("stablehlo.floor"));
  table.add("ceil", rounding_op("stablehlo.ceil"));
  table.add("round", rounding_op("stablehlo.round_nearest_even"));
  table.add("trunc", unary_op(truncate));
  table.add("reciprocal", float_op([](Op x) { return 1 / x; }));
  table.add("sqrt", float_op(hlo::sqrt));
  table.add("rsqrt", float_op([](Op x) { return 1 / sqrt(x); }));
  table.add("exp", float_op(hlo::exp));
  table.add("expm1", float_op(named("stablehlo.exponential_minus_one")));
  table.add("log", float_op(hlo::log));
  table.add("log1p", float_op(hlo::log1p));
  table.add("log2", float_op([](Op x) { return logarithm(x, 2); }));
  table.add("log10", float_op([](Op x) { return logarithm(x, 10); }));
  table.add("sin", float_op(named("stablehlo.sine")));
  table.add("cos", float_op(named("stablehlo.cosine")));
  table.add("tanh", float_op(hlo::tanh));
  table.add("sigmoid", float_op(sigmoid));
  table.add("erf", float_op(named("chlo.erf")));
  table.add("erfinv", float_op(named("chlo.erf_inv")));
}

void add_arithmetic(Table& table) {
  const Traits complex{.complex = true};
  const Traits divides{.divides = true};
  table.add(
      "add.Tensor add.Scalar",
      [](Call& call) { return promoted(call, 0) + scaled(call, "alpha", promoted(call, 1)); },
      complex);
  table.add(
      "sub.Tensor sub.Scalar",
      [](Call& call) { return promoted(call, 0) - scaled(call, "alpha", promoted(call, 1)); },
      complex);
  table.add(
      "rsub.Tensor rsub.Scalar",
      [](Call& call) { return promoted(call, 1) - scaled(call, "alpha", promoted(call, 0)); },
      complex);
  table.add("mul.Tensor mul.Scalar", binary_op(std::multiplies<>()), complex);
  table.add("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode", divide,
            {.complex = true, .divides = true});
  table.add("floor_divide", floor_divide, divides);
  table.add("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", remainder, divides);
  table.add(
      "fmod.Tensor fmod.Scalar", [](Call& call) { return promoted(call, 0) % divisor(call); },
      divides);
  table.add("pow.Tensor_Scalar", pow_scalar, {.fixed = {"exponent"}});
  table.add("pow.Tensor_Tensor pow.Scalar", pow_tensor);
  table.add("maximum", binary_op(hlo::maximum));
  table.add("minimum", binary_op(hlo::minimum));
  table.add("clamp clamp.Tensor clamp_min clamp_min.Tensor clamp_max clamp_max.Tensor", clamp);
  table.add("lerp.Scalar lerp.Tensor", lerp);
  table.add("addcmul", [](Call& call) { return add_product(call, std::multiplies<>()); }, complex);
  table.add("addcdiv", [](Call& call) { return add_product(call, std::divides<>()); });
}

void add_logic(Table& table) {
  const Traits complex{.complex = true};
  table.add("eq.Tensor eq.Scalar", exact_op(hlo::eq), complex);
  table.add("ne.Tensor ne.Scalar", exact_op(hlo::ne), complex);
  table.add("lt.Tensor lt.Scalar", exact_op([](Op a, Op b) { return a < b; }));
  table.add("le.Tensor le.Scalar", exact_op([](Op a, Op b) { return a <= b; }));
  table.add("gt.Tensor gt.Scalar", exact_op([](Op a, Op b) { return a > b; }));
  table.add("ge.Tensor ge.Scalar", exact_op([](Op a, Op b) { return a >= b; }));
  table.add("bitwise_and.Tensor bitwise_and.Scalar", exact_op(std::bit_and<>()));
  table.add("bitwise_or.Tensor bitwise_or.Scalar", exact_op(std::bit_or<>()));
  table.add("bitwise_xor.Tensor bitwise_xor.Scalar", exact_op(std::bit_xor<>()));
  table.add("logical_and", exact_op(std::bit_and<>(), DType::kBool), complex);
  table.add("logical_or", exact_op(std::bit_or<>(), DType::kBool), complex);
  table.add("logical_xor", exact_op(std::bit_xor<>(), DType::kBool), complex);
  table.add("where.self", where, complex);
  table.add("masked_fill.Scalar masked_fill.Tensor", masked_fill, complex);
}

}  // namespace

void add_pointwise(Table& table) {
  add_unary(table);
  add_arithmetic(table);
  add_logic(table);
}

}  // namespace torch_pjrt::ops
