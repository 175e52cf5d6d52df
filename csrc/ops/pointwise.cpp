// Arithmetic, comparison and logic.
#include <cmath>
#include <numbers>

#include "hlo/algorithms.h"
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

Lower float_pair_op(const Binary& function) {
  return [function](Call& call) {
    return function(promoted_to_float(call, 0), promoted_to_float(call, 1));
  };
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
  if (is_complex(x.dtype())) return unary("stablehlo.sign", x);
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
  const Op base = promoted(call, 0);
  const Op exponent = promoted(call, 1);
  if (is_inexact(call.common)) return pow(base, exponent);
  // XLA's own looks at only six bits of the exponent.
  const Dims& dims = call.result().dims;
  const Ops first = {full(call.builder(), {base.dtype(), dims}, 1), broadcast_to(base, dims),
                     broadcast_to(abs(exponent), dims)};
  const Op power = hlo::while_loop(
      first, [](const Ops& now) { return any_of(ne(now[2], 0)); },
      [](const Ops& now) {
        return Ops{select(eq(now[2] & 1, 1), now[0] * now[1], now[0]), now[1] * now[1],
                   shift_right(now[2], 1)};
      })[0];
  return select((exponent < 0) & ne(abs(base), 1), 0, power);
}

Op greatest_divisor(Call& call) {
  const Dims& dims = call.result().dims;
  return hlo::while_loop(
      {broadcast_to(abs(promoted(call, 0)), dims), broadcast_to(abs(promoted(call, 1)), dims)},
      [](const Ops& now) { return any_of(ne(now[1], 0)); },
      [](const Ops& now) {
        const Op done = eq(now[1], 0);
        return Ops{select(done, now[0], now[1]), select(done, 0, now[0] % now[1])};
      })[0];
}

Op shifted_right(Op x, Op bits) {
  return binary(is_signed_integer(x.dtype()) ? "stablehlo.shift_right_arithmetic"
                                             : "stablehlo.shift_right_logical",
                x, bits);
}

Op sign_bit(Op x) {
  if (!is_float(x.dtype())) return x < 0;
  return bitcast(x, x.dtype() == DType::kF64 ? DType::kI64 : DType::kI32) < 0;
}

Op angle(Op x) {
  if (is_complex(x.dtype())) return binary("stablehlo.atan2", imag(x), real(x));
  return select(is_nan(x), x, convert(x < 0, x.dtype()) * std::numbers::pi);
}

// Through float64, in which every narrower number is normal.
Results split_exponent(Call& call) {
  const Op x = in_float64(call.tensor("self"));
  const Op bits = bitcast(x, DType::kI64);
  const Op exponent = (shift_right(bits, 52) & 0x7ff) - 1022;
  const Op is_plain = ne(x, 0) & (abs(x) < HUGE_VAL);
  const Op mantissa = bitcast(bits - binary("stablehlo.shift_left", exponent, 52), DType::kF64);
  return {select(is_plain, mantissa, x), select(is_plain, exponent, 0)};
}

Op hypotenuse(Op a, Op b) {
  return select(eq(abs(a), HUGE_VAL) | eq(abs(b), HUGE_VAL), HUGE_VAL, abs(complex(a, b)));
}

Op polar(Op size, Op turn) {
  return complex(size * unary("stablehlo.cosine", turn), size * unary("stablehlo.sine", turn));
}

Op clamp(Call& call) {
  Op x = promoted(call, "self");
  if (call.has("min")) x = maximum(x, promoted(call, "min"));
  return call.has("max") ? minimum(x, promoted(call, "max")) : x;
}

Op interpolate(Call& call) {
  return lerp(promoted(call, "self"), promoted(call, "end"), promoted(call, "weight"));
}

// factor * cosh(x) or factor * sinh(x), which overflows no sooner than the product does.
Op times_hyperbolic(Op factor, const char* function, Op x) {
  const Op root = exp(abs(x) / 2);
  const Op half =
      std::string_view(function) == "chlo.sinh" ? sign(x) * 0.5 : x.builder().real(0.5, x.dtype());
  const Op large = select(eq(factor, 0), factor * half, factor * half * root * root);
  return select(abs(x) > 20, large, factor * unary(function, x));
}

// XLA's complex sine and cosine multiply zero by infinity.
Op any_sine(Op x) {
  if (!is_complex(x.dtype())) return unary("stablehlo.sine", x);
  return complex(times_hyperbolic(any_sine(real(x)), "chlo.cosh", imag(x)),
                 times_hyperbolic(unary("stablehlo.cosine", real(x)), "chlo.sinh", imag(x)));
}

Op any_cosine(Op x) {
  if (!is_complex(x.dtype())) return unary("stablehlo.cosine", x);
  return complex(times_hyperbolic(any_cosine(real(x)), "chlo.cosh", imag(x)),
                 times_hyperbolic(-any_sine(real(x)), "chlo.sinh", imag(x)));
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
  table.add("sign sgn", unary_op(sign), complex);
  table.add("isnan", unary_op(hlo::is_nan), complex);
  table.add("isposinf", float_op([](Op x) { return eq(x, HUGE_VAL); }));
  table.add("isneginf", float_op([](Op x) { return eq(x, -HUGE_VAL); }));
  table.add("bitwise_not", unary_op(std::bit_not<>()));
  table.add("logical_not", [](Call& call) { return ~call.tensor(0, DType::kBool); }, complex);
  table.add("floor", rounding_op("stablehlo.floor"));
  table.add("ceil", rounding_op("stablehlo.ceil"));
  table.add("round", rounding_op("stablehlo.round_nearest_even"));
  table.add("trunc", unary_op(truncate));
  table.add("reciprocal", float_op([](Op x) { return 1 / x; }), complex);
  table.add("sqrt", float_op(hlo::sqrt), complex);
  table.add("rsqrt", float_op([](Op x) { return 1 / sqrt(x); }), complex);
  table.add("exp", float_op(hlo::exp), complex);
  table.add("expm1", float_op(named("stablehlo.exponential_minus_one")));
  table.add("log", float_op(hlo::log), complex);
  table.add("log1p", float_op(hlo::log1p));
  table.add("log2", float_op([](Op x) { return logarithm(x, 2); }));
  table.add("log10", float_op([](Op x) { return logarithm(x, 10); }));
  table.add("sin", float_op(any_sine), complex);
  table.add("cos", float_op(any_cosine), complex);
  table.add("tanh", float_op(hlo::tanh), complex);
  table.add("sigmoid", float_op(sigmoid));
  table.add("erf", float_op(named("chlo.erf")));
  table.add("tan", float_op(named("stablehlo.tan")));
  table.add("asin", float_op(named("chlo.asin")));
  table.add("acos", float_op(named("chlo.acos")));
  table.add("atan", float_op(named("chlo.atan")));
  table.add("sinh", float_op(named("chlo.sinh")));
  table.add("cosh", float_op(named("chlo.cosh")));
  table.add("asinh", float_op(named("chlo.asinh")));
  table.add("acosh", float_op(named("chlo.acosh")));
  table.add("atanh", float_op(named("chlo.atanh")));
  table.add("exp2", float_op([](Op x) { return pow(2, x); }));
  table.add("signbit", unary_op(sign_bit));
  table.add("angle", float_op(angle), complex);
  table.add("conj_physical.out", unary_op(hlo::conj), complex);
  table.add("frexp.Tensor", split_exponent);
  table.add("erfc", float_op(named("chlo.erfc")));
  table.add("erfinv", float_op(named("chlo.erf_inv")));
}

void add_arithmetic(Table& table) {
  const Traits complex{.complex = true};
  const Traits divides{.probes_ones = true};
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
            {.complex = true, .probes_ones = true});
  table.add("floor_divide", floor_divide, divides);
  table.add("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", remainder, divides);
  table.add(
      "fmod.Tensor fmod.Scalar", [](Call& call) { return promoted(call, 0) % divisor(call); },
      divides);
  table.add("pow.Tensor_Scalar", pow_scalar, {.complex = true, .static_scalars = {"exponent"}});
  table.add("pow.Tensor_Tensor pow.Scalar", pow_tensor);
  table.add("gcd", greatest_divisor);
  table.add("atan2", float_pair_op([](Op a, Op b) { return binary("stablehlo.atan2", a, b); }));
  table.add("hypot", float_pair_op(hypotenuse));
  table.add("copysign.Tensor",
            float_pair_op([](Op a, Op b) { return select(sign_bit(b), -abs(a), abs(a)); }));
  table.add("nextafter", exact_op([](Op a, Op b) { return binary("chlo.next_after", a, b); }));
  table.add("complex", binary_op(hlo::complex));
  table.add("polar", binary_op(polar));
  table.add("fmax", binary_op([](Op a, Op b) { return select((a < b) | is_nan(a), b, a); }));
  table.add("fmin", binary_op([](Op a, Op b) { return select((b < a) | is_nan(a), b, a); }));
  table.add("maximum", binary_op(hlo::maximum));
  table.add("minimum", binary_op(hlo::minimum));
  table.add("clamp clamp.Tensor clamp_min clamp_min.Tensor clamp_max clamp_max.Tensor", clamp);
  table.add("lerp.Scalar lerp.Tensor", interpolate);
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
  table.add(
      "bitwise_left_shift.Tensor __lshift__.Tensor __lshift__.Scalar __ilshift__.Tensor "
      "__ilshift__.Scalar",
      exact_op([](Op a, Op b) { return binary("stablehlo.shift_left", a, b); }));
  table.add(
      "bitwise_right_shift.Tensor __rshift__.Tensor __rshift__.Scalar __irshift__.Tensor "
      "__irshift__.Scalar",
      exact_op(shifted_right));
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
