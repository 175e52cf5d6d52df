// Special functions. Those that XLA lacks are worked out in float64, from their definitions.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "hlo/algorithms.h"
#include "ops/common.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

using std::numbers::pi;
using std::numbers::sqrt2;

Lower in_double(const std::function<Op(Op)>& function) {
  return [function](Call& call) { return function(in_float64(promoted_to_float(call, 0))); };
}

Op sine(Op x) { return unary("stablehlo.sine", x); }
Op sinh_squared(Op x) { return pow(unary("chlo.sinh", x), 2); }

// The integral from zero to `end`, by the midpoint rule, whose error falls exponentially for the
// even, smooth and vanishing functions below. `integrand` gets a further last axis.
Op integral(Op end, const std::function<Op(Op)>& integrand) {
  constexpr int64_t kSteps = 96;
  const Op step = end / kSteps;
  const Op t = with_last_axis(step) * (positions(end.builder(), {kSteps}, 0, end.dtype()) + 0.5);
  return reduce_sum(integrand(t), {end.rank()}) * step;
}

// exp(-|x|) I(x), of order zero or one.
Op scaled_bessel_i(Op x, int order) {
  const Op size = abs(x);
  const Op area = integral(minimum(sqrt(200 / size), pi), [&](Op t) {
    const Op decay = exp(-2 * with_last_axis(size) * pow(sine(t / 2), 2));
    return order == 0 ? decay : decay * pow(sine(t), 2);
  });
  return select(eq(size, HUGE_VAL), 0, (order == 0 ? area : area * x) / pi);
}

// exp(x) K(x), likewise.
Op scaled_bessel_k(Op x, int order) {
  const Op area = integral(2 * unary("chlo.asinh", sqrt(20 / x)), [&](Op t) {
    const Op decay = exp(-2 * with_last_axis(x) * sinh_squared(t / 2));
    return order == 0 ? decay : decay * unary("chlo.cosh", t);
  });
  return select(eq(x, 0), HUGE_VAL, select(eq(x, HUGE_VAL), 0, area));
}

Op erfcx(Op x) {
  const Op r = 1 / (2 * x * x);
  const Op far = (1 - r * (1 - 3 * r * (1 - 5 * r * (1 - 7 * r * (1 - 9 * r * (1 - 11 * r)))))) / x;
  return select(x > 25, far * std::numbers::inv_sqrtpi, exp(x * x) * unary("chlo.erfc", x));
}

// Newton's method on the logarithm of the distribution function, which keeps the tails exact.
Op normal_quantile(Op p) {
  const Op tail = minimum(p, 1 - p);
  const Op depth =
      hlo::for_loop(p.builder().integer(6), {sqrt(-2 * log(2 * tail))}, [&](Op, const Ops& now) {
        const Op ratio = erfcx(now[0] / sqrt2);
        return Ops{now[0] +
                   (log(ratio / (2 * tail)) - now[0] * now[0] / 2) * ratio * std::sqrt(pi / 2)};
      })[0];
  const Op distance = select(eq(tail, 0), HUGE_VAL, depth);
  return select(p < 0.5, -distance, distance);
}

Op digamma(Op x) {
  const Op pole = select(1 / x < 0, x.builder().real(HUGE_VAL, x.dtype()), -HUGE_VAL);
  return select(eq(x, 0), pole, unary("chlo.digamma", x));
}

// XLA's own is accurate only for a positive q, so the terms before that are summed here.
Op hurwitz_zeta(Op s, Op q) {
  constexpr double kMostTerms = 1e6;
  const auto is_early = [](Op at) { return (at < 0) & (at > -kMostTerms) & ne(at, floor(at)); };
  const Dims dims = hlo::broadcast_dims(s.dims(), q.dims());
  const Ops early = hlo::while_loop(
      {broadcast_to(q, dims), full(q.builder(), {q.dtype(), dims}, 0)},
      [&](const Ops& now) { return any_of(is_early(now[0])); },
      [&](const Ops& now) {
        const Op counts = is_early(now[0]);
        return Ops{select(counts, now[0] + 1, now[0]), now[1] + select(counts, pow(now[0], -s), 0)};
      });
  const Op is_pole = eq(s, 1) | ((s > 1) & (q <= 0) & eq(q, floor(q)));
  return select(s < 1, NAN, select(is_pole, HUGE_VAL, early[1] + binary("chlo.zeta", s, early[0])));
}

Op polygamma(Call& call) {
  const Op x = in_float64(promoted_to_float(call, "self"));
  const double n = call.number("n");
  if (n == 0) return digamma(x);
  const auto series = [&](Op q) { return hurwitz_zeta(call.builder().real(n + 1, q.dtype()), q); };
  if (n == 1) return select(x < 0.5, pow(pi / sine(pi * x), 2) - series(1 - x), series(x));
  return (std::fmod(n, 2) == 0 ? -1 : 1) * std::tgamma(n + 1) * series(x);
}

// Gives polynomial k + 1 from polynomial k and the one before it.
using Recurrence = std::function<Op(Op x, Op k, Op current, Op before)>;

// `before_first` is polynomial -1, chosen so that the recurrence gives the right polynomial 1.
Lower polynomial(const Recurrence& next, const std::function<Op(Op)>& before_first,
                 bool shifted = false) {
  return [=](Call& call) {
    const Dims& dims = call.result().dims;
    Op x = broadcast_to(in_float64(promoted_to_float(call, "x")), dims);
    if (shifted) x = 2 * x - 1;
    const Op degree = call.tensor("n", DType::kI64);
    const Ops first = {full(call.builder(), x.type(), 1), broadcast_to(before_first(x), dims)};
    const Op value =
        hlo::for_loop(reduce_max(flatten(degree), {0}), first, [&](Op k, const Ops& now) {
          return Ops{select(k < degree, next(x, convert(k, x.dtype()), now[0], now[1]), now[0]),
                     now[0]};
        })[0];
    return select(degree < 0, 0, value);
  };
}

void add_polynomials(Table& table) {
  const auto constant = [](double value) {
    return [value](Op x) { return x.builder().real(value, x.dtype()); };
  };
  const Recurrence chebyshev = [](Op x, Op, Op p, Op q) { return 2 * x * p - q; };
  for (const bool shifted : {false, true}) {
    const std::string name =
        shifted ? "special_shifted_chebyshev_polynomial_" : "special_chebyshev_polynomial_";
    table.add(name + 't', polynomial(chebyshev, std::identity(), shifted));
    table.add(name + 'u', polynomial(chebyshev, constant(0), shifted));
    table.add(name + 'v', polynomial(chebyshev, constant(1), shifted));
    table.add(name + 'w', polynomial(chebyshev, constant(-1), shifted));
  }
  const auto add = [&](const char* name, const Recurrence& next) {
    table.add(name, polynomial(next, constant(0)));
  };
  add("special_hermite_polynomial_h", [](Op x, Op k, Op p, Op q) { return 2 * (x * p - k * q); });
  add("special_hermite_polynomial_he", [](Op x, Op k, Op p, Op q) { return x * p - k * q; });
  add("special_laguerre_polynomial_l",
      [](Op x, Op k, Op p, Op q) { return ((2 * k + 1 - x) * p - k * q) / (k + 1); });
  add("special_legendre_polynomial_p",
      [](Op x, Op k, Op p, Op q) { return ((2 * k + 1) * x * p - k * q) / (k + 1); });
}

void add_bessel(Table& table, int order) {
  const auto add = [&](std::string names, const std::function<Op(Op)>& function) {
    std::ranges::replace(names, '#', static_cast<char>('0' + order));
    table.add(names, in_double(function));
  };
  add("special_i#e", [=](Op x) { return scaled_bessel_i(x, order); });
  add(order == 0 ? "i0 special_modified_bessel_i0" : "special_i1 special_modified_bessel_i1",
      [=](Op x) { return scaled_bessel_i(x, order) * exp(abs(x)); });
  add("special_scaled_modified_bessel_k#", [=](Op x) { return scaled_bessel_k(x, order); });
  add("special_modified_bessel_k#", [=](Op x) { return scaled_bessel_k(x, order) * exp(-x); });
}

}  // namespace

void add_special(Table& table) {
  table.add("lgamma", in_double([](Op x) { return unary("chlo.lgamma", x); }));
  table.add("digamma", in_double(digamma));
  table.add("polygamma", polygamma);
  table.add("special_erfcx", in_double(erfcx));
  table.add("special_ndtri", in_double(normal_quantile));
  table.add("special_zeta", [](Call& call) {
    return hurwitz_zeta(in_float64(promoted_to_float(call, 0)),
                        in_float64(promoted_to_float(call, 1)));
  });
  add_bessel(table, 0);
  add_bessel(table, 1);
  add_polynomials(table);
}

}  // namespace torch_pjrt::ops
