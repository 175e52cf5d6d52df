#include "hlo/chlo.h"

#include <array>
#include <cmath>
#include <map>
#include <numbers>
#include <stdexcept>

#include "base/text.h"
#include "hlo/algorithms.h"
#include "hlo/elementwise.h"

namespace torch_pjrt::hlo {
namespace {

using std::numbers::inv_sqrtpi;
using std::numbers::ln2;
using std::numbers::pi;

// B(2), B(4) and so on.
constexpr std::array kBernoulli = {1. / 6,  -1. / 30,     1. / 42, -1. / 30,
                                   5. / 66, -691. / 2730, 7. / 6,  -3617. / 510};
// The asymptotic series are exact to double precision from here on.
constexpr int kShift = 10;
// Below this the error function has a series, and above it a continued fraction.
constexpr double kErfSplit = 1.5;

bool is_double(Op x) { return x.dtype() == DType::kF64; }
Op filled(Op like, double value) { return full(like.builder(), like.type(), value); }
Op expm1(Op x) { return unary("stablehlo.exponential_minus_one", x); }
Op atan2(Term y, Term x) { return binary("stablehlo.atan2", y, x); }
Op signed_like(Op x, Op magnitude) { return unary("stablehlo.sign", x) * magnitude; }
Op cosine_of_arcsine(Op x) { return sqrt((1 - x) * (1 + x)); }
// Of x's distance from the nearest integer, which is exact.
Op angle_in_period(Op x) { return pi * (x - unary("stablehlo.round_nearest_even", x)); }
Op is_pole(Op x) { return (x <= 0) & eq(x, floor(x)); }

// Squaring last puts off the overflow.
Op half_exp(Op x) {
  const Op root = exp(0.5 * x);
  return 0.5 * root * root;
}

Op sinh(Op x) {
  return select(abs(x) < 1, 0.5 * (expm1(x) - expm1(-x)), half_exp(x) - half_exp(-x));
}

Op asinh(Op x) {
  const Op a = abs(x);
  return signed_like(x, select(a > 1e8, log(a) + ln2, log1p(a + a * a / (1 + sqrt(1 + a * a)))));
}

Op acosh(Op x) {
  const Op near = log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1));
  return select(x > 1e8, log(x) + ln2, near);
}

// Its terms are all of one sign, so nothing cancels.
Op erf_by_series(Op x) {
  Op sum = filled(x, 1);
  for (int n = is_double(x) ? 26 : 15; n > 0; --n) sum = 1 + sum * (x * x) * (2.0 / (2 * n + 1));
  return 2 * inv_sqrtpi * x * exp(-x * x) * sum;
}

// The even part of Laplace's continued fraction.
Op erfc_by_fraction(Op x) {
  x = minimum(x, 30);
  const Op square = x * x;
  Op tail = filled(x, 0);
  for (int n = is_double(x) ? 45 : 10; n > 0; --n) {
    tail = n * (n - 0.5) / (square + (2 * n + 0.5) - tail);
  }
  return inv_sqrtpi * x * exp(-square) / (square + 0.5 - tail);
}

Op erf(Op x) {
  return select(abs(x) < kErfSplit, erf_by_series(x), signed_like(x, 1 - erfc_by_fraction(abs(x))));
}

Op erfc(Op x) {
  const Op tail = erfc_by_fraction(abs(x));
  return select(abs(x) < kErfSplit, 1 - erf_by_series(x), select(x > 0, tail, 2 - tail));
}

// Winitzki's estimate, then Halley's method.
Op erf_inv(Op y) {
  constexpr double kShape = 0.147;
  const Op a = abs(y);
  const Op logarithm = log1p(-a) + log1p(a);
  const Op offset = 2 / (pi * kShape) + 0.5 * logarithm;
  const Op estimate = sqrt(sqrt(offset * offset - logarithm / kShape) - offset);
  Op x = select(a < 0.1, a * (0.5 / inv_sqrtpi), estimate);
  for (int turn = is_double(y) ? 3 : 2; turn > 0; --turn) {
    const Op excess = select(x < kErfSplit, erf_by_series(x) - a, (1 - a) - erfc_by_fraction(x));
    x = x - excess / (2 * inv_sqrtpi * exp(-x * x) + x * excess);
  }
  return signed_like(y, select(eq(a, 1), HUGE_VAL, x));
}

// The sum of B(2n) weight(2n) / z^(2n).
Op bernoulli_series(Op z, double (*weight)(double)) {
  Op sum = filled(z, 0);
  for (size_t n = kBernoulli.size(); n > 0; --n) {
    sum = (sum + kBernoulli.at(n - 1) * weight(2.0 * static_cast<double>(n))) / (z * z);
  }
  return sum;
}

Op lgamma(Op x) {
  const Op right = select(x < 0.5, 1 - x, x);
  Op skipped = filled(x, 0);
  for (int i = 0; i < kShift; ++i) skipped = skipped + log(right + i);
  const Op z = right + kShift;
  const Op stirling = (z - 0.5) * log(z) - z + 0.5 * std::log(2 * pi) - skipped +
                      z * bernoulli_series(z, [](double n) { return 1 / (n * (n - 1)); });
  const Op reflected =
      std::log(pi) - log(abs(unary("stablehlo.sine", angle_in_period(x)))) - stirling;
  return select(is_pole(x) | eq(x, HUGE_VAL), HUGE_VAL, select(x < 0.5, reflected, stirling));
}

Op digamma(Op x) {
  const Op right = select(x < 0.5, 1 - x, x);
  const Op z = right + kShift;
  Op sum = log(z) - 0.5 / z - bernoulli_series(z, [](double n) { return 1 / n; });
  for (int i = 0; i < kShift; ++i) sum = sum - 1 / (right + i);
  const Op reflected = sum - pi / unary("stablehlo.tan", angle_in_period(x));
  return select(is_pole(x), NAN, select(x < 0.5, reflected, sum));
}

// By the Euler-Maclaurin formula, for a positive q.
Op zeta(Op s, Op q) {
  const Op z = q + kShift;
  Op sum = pow(z, -s) * (z / (s - 1) + 0.5);
  for (int i = kShift - 1; i >= 0; --i) sum = sum + pow(q + i, -s);
  Op term = pow(z, -s) * s / (2 * z);
  double n = 2;
  for (double bernoulli : kBernoulli) {
    sum = sum + bernoulli * term;
    term = term * (s + (n - 1)) * (s + n) / ((n + 1) * (n + 2) * z * z);
    n += 2;
  }
  return sum;
}

DType signed_bits_of(Op x) {
  if (is_half(x.dtype())) return DType::kI16;
  return is_double(x) ? DType::kI64 : DType::kI32;
}

// Integers in the total order of the floats. It is its own inverse.
Op ordered(Op bits) { return select(bits < 0, bits ^ highest(bits.builder(), bits.dtype()), bits); }

Op next_after(Op x, Op toward) {
  const DType integer = signed_bits_of(x);
  // The two zeros are neighbours in that order, and one must be passed over.
  const Op bits = bitcast(x, integer);
  const Op sign = bitcast(toward, integer) & lowest(x.builder(), integer);
  const Op place = ordered(select(eq(x, 0), sign, bits));
  const Op next = bitcast(ordered(select(x < toward, place + 1, place - 1)), x.dtype());
  return select(is_nan(x) | is_nan(toward), NAN, select(eq(x, toward), toward, next));
}

using Function = Op (*)(Op);

const std::map<std::string_view, Function>& functions() {
  static const std::map<std::string_view, Function> all = {
      {"chlo.asin", [](Op x) { return atan2(x, cosine_of_arcsine(x)); }},
      {"chlo.acos", [](Op x) { return atan2(cosine_of_arcsine(x), x); }},
      {"chlo.atan", [](Op x) { return atan2(x, 1); }},
      {"chlo.sinh", sinh},
      {"chlo.cosh", [](Op x) { return half_exp(x) + half_exp(-x); }},
      {"chlo.asinh", asinh},
      {"chlo.acosh", acosh},
      {"chlo.atanh", [](Op x) { return 0.5 * (log1p(x) - log1p(-x)); }},
      {"chlo.erf", erf},
      {"chlo.erfc", erfc},
      {"chlo.erf_inv", erf_inv},
      {"chlo.lgamma", lgamma},
      {"chlo.digamma", digamma}};
  return all;
}

// `name` includes the dialect. The operands are real floats of one type.
Op expand_chlo(std::string_view name, const Ops& operands) {
  const DType dtype = operands[0].dtype();
  const auto widened = [&](size_t i) { return convert(operands.at(i), math_type_of(dtype)); };
  if (is_float(dtype)) {
    if (name == "chlo.next_after") return next_after(operands[0], operands.at(1));
    if (name == "chlo.zeta") return convert(zeta(widened(0), widened(1)), dtype);
    if (functions().contains(name)) return convert(functions().at(name)(widened(0)), dtype);
  }
  throw std::invalid_argument(
      str_cat(name, " of ", name_of(dtype), " has no portable StableHLO form"));
}

Ops expand_top_k(Op x, int64_t k) {
  const int64_t axis = x.rank() - 1;
  const Op keys = ordered(bitcast(x, signed_bits_of(x)));
  const Ops sorted =
      sort({keys, x, iota(x.builder(), {DType::kI32, x.dims()}, axis)}, axis, std::greater<>());
  return {slice_axis(sorted[1], axis, 0, k), slice_axis(sorted[2], axis, 0, k)};
}

}  // namespace

Target portable_target() {
  return {.portable = true, .expand_chlo = expand_chlo, .expand_top_k = expand_top_k};
}

}  // namespace torch_pjrt::hlo
