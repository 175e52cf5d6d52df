// Random numbers. Element i of a call is output i of SplitMix64 started from the call's key. That
// is plain arithmetic, so it fuses with its users and gives the same bits on every plugin.
#include <cmath>
#include <limits>
#include <numbers>

#include "hlo/algorithms.h"
#include "ops/common.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

using std::numbers::pi;

int significand_bits(DType dtype) {
  if (dtype == DType::kBF16) return 8;
  if (dtype == DType::kF16) return 11;
  return dtype == DType::kF64 ? 53 : 24;
}

Op fraction_of(Op bits, int count, DType dtype) {
  const Op whole = convert(shift_right(bits, 64 - count), count < 32 ? DType::kI32 : DType::kI64);
  return convert(whole, math_type_of(dtype)) * std::ldexp(1.0, -count);
}

// A stretch of the call's stream, one number for each element.
struct Draw {
  static Draw first(Call& call) { return {call.random_key(), call.result().dims}; }

  Draw later(Op draws) const {
    return {split_mix_skipped(key, convert(draws, DType::kU64) *
                                       key.builder().integer(product(dims), DType::kU64)),
            dims};
  }

  // The partitioner divides an iota along each axis, and so each device draws only its own.
  Op places() const {
    hlo::Builder& builder = key.builder();
    if (builder.target.partitions == 0) return positions(builder, {product(dims)}, 0, DType::kU64);
    Op places = builder.integer(0, DType::kU64);
    for (int64_t axis = 0; axis < std::ssize(dims); ++axis)
      places = places * builder.integer(dims[axis], DType::kU64) +
               positions(builder, dims, axis, DType::kU64);
    return places;
  }
  Op bits() const { return reshape(split_mix(key, places()), dims); }
  Op fraction(int count, DType dtype) const { return fraction_of(bits(), count, dtype); }

  // In [0, 1), and exact in `dtype`.
  Op unit(DType dtype) const { return fraction(significand_bits(dtype), dtype); }
  // In (0, 1).
  Op open_unit() const {
    const DType dtype = key.builder().narrowed(DType::kF64);
    const int count = significand_bits(dtype);
    return fraction(count - 1, dtype) + std::ldexp(1.0, -count);
  }
  Op exponential() const { return -log(open_unit()); }

  Op normal(DType dtype) const {
    const double half_step = std::ldexp(1.0, -significand_bits(dtype));
    return std::numbers::sqrt2 * unary("chlo.erf_inv", 2 * unit(dtype) - (1 - half_step));
  }

  Op key;
  Dims dims;
};

Op uniform(Call& call) {
  const DType dtype = call.result().dtype;
  const Op from = call.tensor("from", DType::kF64);
  const Op to = call.tensor("to", DType::kF64);
  const auto sample = [&](const Draw& draw) {
    const Op unit = draw.unit(real_of(dtype));
    const Op value = convert(convert(from, unit.dtype()) + unit * convert(to - from, unit.dtype()),
                             real_of(dtype));
    // Rounding may have reached the open end.
    return select(eq(value, convert(to, value.dtype())), convert(from, value.dtype()), value);
  };
  const Draw draw = Draw::first(call);
  return is_complex(dtype) ? complex(sample(draw), sample(draw.later(call.builder().integer(1))))
                           : sample(draw);
}

Op normal(Call& call) {
  const DType dtype = math_type_of(real_of(call.result().dtype));
  const Op mean = call.tensor("mean", dtype);
  const Op deviation = call.tensor("std", dtype);
  const auto* given = std::get_if<Operand>(&call.at("std").value);
  if (given != nullptr && !given->is_scalar) {
    call.raise_later(~(deviation >= 0), "normal expects all elements of std >= 0.0");
  }
  const Draw draw = Draw::first(call);
  if (!is_complex(call.result().dtype)) return mean + deviation * draw.normal(dtype);
  const auto part = [&](const Draw& each) {
    return mean + deviation / std::numbers::sqrt2 * each.normal(dtype);
  };
  return complex(part(draw), part(draw.later(call.builder().integer(1))));
}

Op probabilities(Call& call, Name name) {
  const Op p = call.tensor(name, DType::kF64);
  call.raise_later(~((p >= 0) & (p <= 1)), "expected every probability to be in [0, 1]");
  return p;
}

Op bernoulli(Call& call, Name chance) {
  return Draw::first(call).unit(DType::kF32) < convert(probabilities(call, chance), DType::kF32);
}

// Without an end, up to the last integer that the dtype holds with all before it.
Op random_integers(Call& call) {
  hlo::Builder& builder = call.builder();
  const DType dtype = call.result().dtype;
  const Op from = call.has("from") ? call.tensor("from") : builder.integer(0);
  Op end = is_float(dtype) ? builder.integer((int64_t{1} << significand_bits(dtype)) + 1)
                           : convert(highest(builder, dtype), DType::kI64) + 1;
  if (call.has("to")) end = call.tensor("to");
  const Op count = bitcast(end - from, DType::kU64);
  const Op bits = Draw::first(call).bits();
  return bitcast(select(eq(count, 0), bits, bits % count), DType::kI64) + from;
}

// `attempt` gives a candidate for each element from two draws, and whether it is accepted.
Op first_accepted(Call& call, const std::function<Ops(const Draw&, const Draw&)>& attempt) {
  // Each attempt succeeds more often than not, so only bad parameters come near this.
  constexpr int kMostAttempts = 200;
  hlo::Builder& builder = call.builder();
  const Draw draw = Draw::first(call);
  return hlo::while_loop(
      {full(builder, {DType::kF64, draw.dims}, NAN), builder.integer(0)},
      [](const Ops& now) { return any_of(is_nan(now[0])) & (now[1] < kMostAttempts); },
      [&](const Ops& now) {
        const Ops tried = attempt(draw.later(2 * now[1] + 1), draw.later(2 * now[1] + 2));
        return Ops{select(is_nan(now[0]) & tried[1], tried[0], now[0]), now[1] + 1};
      })[0];
}

// The logarithm of a sample, by Marsaglia and Tsang's method.
Op log_gamma_sample(Call& call) {
  const Op shape = in_float64(call.tensor("self"));
  const Op d = select(shape < 1, shape + 1, shape) - 1.0 / 3;
  const Op sample = first_accepted(call, [&](const Draw& first, const Draw& second) {
    const Op x = first.normal(DType::kF64);
    const Op log_v = 3 * log1p(x / sqrt(9 * d));
    return Ops{log(d) + log_v, -second.exponential() < x * x / 2 + d * (1 - exp(log_v) + log_v)};
  });
  return select(shape < 1, sample - Draw::first(call).exponential() / shape, sample);
}

// Samples must stay inside their open support after rounding.
Op at_least_tiny(const Call& call, Op x) {
  const bool is_double = call.result().dtype == DType::kF64;
  return maximum(
      x, is_double ? std::numeric_limits<double>::min() : std::numeric_limits<float>::min());
}

Op dirichlet(Call& call) {
  const Op logs = at_least_1d(log_gamma_sample(call));
  const Op weights = exp(logs - with_last_axis(reduce_max(logs, {logs.rank() - 1})));
  const Op shares = weights / with_last_axis(reduce_sum(weights, {logs.rank() - 1}));
  return minimum(at_least_tiny(call, shares),
                 1 - std::ldexp(1.0, -significand_bits(call.result().dtype)));
}

Op log_factorial(Op k) { return unary("chlo.lgamma", k + 1); }

// Stadlober's ratio of uniforms, for the Poisson and binomial distributions.
Op count_sample(Call& call, Op mean, Op variance, Op mode, const std::function<Op(Op)>& log_mass) {
  const double factor = std::sqrt(8 / std::numbers::e);
  const Op width = factor * sqrt(variance + 0.5) + (3 - std::sqrt(12 / std::numbers::e));
  const Op peak = log_mass(mode);
  return first_accepted(call, [&](const Draw& first, const Draw& second) {
    const Op u = first.open_unit();
    const Op k = floor(mean + 0.5 + width * (second.open_unit() - 0.5) / u);
    return Ops{select(eq(mean, 0), 0, k),
               eq(mean, 0) | ((k >= 0) & (2 * log(u) <= log_mass(k) - peak))};
  });
}

Op poisson(Call& call) {
  const Op rate = in_float64(call.tensor("self"));
  call.raise_later(~(rate >= 0), "invalid Poisson rate, expected rate to be non-negative");
  return count_sample(call, rate, rate, floor(rate),
                      [&](Op k) { return k * log(rate) - log_factorial(k); });
}

Op binomial(Call& call) {
  const Op n = maximum(in_float64(call.tensor("count")), 0);
  const Op given = call.tensor("prob", DType::kF64);
  const Op p = maximum(minimum(given, 1 - given), 0);
  const Op rare = count_sample(call, n * p, n * p * (1 - p), floor((n + 1) * p), [&](Op k) {
    return select(k > n, -HUGE_VAL, k * log(p / (1 - p)) - log_factorial(k) - log_factorial(n - k));
  });
  return select(given > 0.5, n - rare, rare);
}

// Without replacement the categories race, each at its own rate.
Op multinomial(Call& call) {
  const Op weights = call.tensor("self", DType::kF64);
  const int64_t axis = weights.rank() - 1;
  const Op total = with_last_axis(reduce_sum(weights, {axis}));
  call.raise_later(~((weights >= 0) & (weights < HUGE_VAL)),
                   "probability tensor contains either `inf`, `nan` or element < 0");
  call.raise_later(total <= 0, "invalid multinomial distribution (sum of probabilities <= 0)");
  if (!call.flag("replacement")) {
    const Op speeds = weights / Draw{call.random_key(), weights.dims()}.exponential();
    return first_in_order(speeds, call.integer("num_samples"), true)[1];
  }
  const Op places =
      insertion_points(running_sum(weights, axis), Draw::first(call).open_unit() * total, true);
  return minimum(places, call.builder().integer(weights.dim(-1) - 1));
}

Op randomized_leaky_relu(Call& call) {
  const Op x = call.widened("self");
  const Op lower = call.tensor("lower", x.dtype());
  const Op upper = call.tensor("upper", x.dtype());
  if (!call.flag("training")) return select(x > 0, x, x * ((lower + upper) / 2));
  const Op slopes = select(x <= 0, lower + Draw::first(call).unit(x.dtype()) * (upper - lower), 1);
  call.mutate("noise", slopes);
  return x * slopes;
}

}  // namespace

Op uniform_at(Op key, Op places) {
  return fraction_of(split_mix(key, places), significand_bits(DType::kF32), DType::kF32);
}

void add_random(Table& table) {
  const auto is_range = [](const std::vector<double>& ends) {
    constexpr double kLargestHalf = 65504;
    return ends[0] <= ends[1] && ends[1] - ends[0] <= kLargestHalf;
  };
  const auto has_spread = [](const std::vector<double>& numbers) {
    return numbers.empty() || numbers.back() >= 0;
  };
  table.add("uniform_", uniform,
            {.complex = true, .dynamic_floats = {"from", "to"}, .are_usual = is_range});
  table.add("normal_ normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor", normal,
            {.complex = true, .dynamic_floats = {"mean", "std"}, .are_usual = has_spread});
  table.add("bernoulli_.float bernoulli_.Tensor", [](Call& call) { return bernoulli(call, "p"); },
            {.dynamic_floats = {"p"}});
  table.add("bernoulli.out", [](Call& call) { return bernoulli(call, "self"); });
  table.add("random_ random_.from random_.to", random_integers);
  table.add("exponential_",
            [](Call& call) { return Draw::first(call).exponential() / call.number("lambd"); });
  table.add("geometric_", [](Call& call) {
    return floor(Draw::first(call).exponential() / -std::log1p(-call.number("p"))) + 1;
  });
  table.add("cauchy_", [](Call& call) {
    return call.number("median") +
           call.number("sigma") *
               unary("stablehlo.tan", pi * (Draw::first(call).open_unit() - 0.5));
  });
  table.add("log_normal_", [](Call& call) { return exp(normal(call)); });
  table.add("_standard_gamma",
            [](Call& call) { return at_least_tiny(call, exp(log_gamma_sample(call))); },
            {.probes_ones = true});
  table.add("_sample_dirichlet", dirichlet, {.probes_ones = true});
  table.add("poisson", poisson);
  table.add("binomial", binomial);
  table.add("multinomial", multinomial, {.probes_ones = true});
  table.add("randperm.generator_out",
            [](Call& call) { return sorted_with_positions(Draw::first(call).bits(), false)[1]; });
  table.add("rrelu_with_noise", randomized_leaky_relu);
}

}  // namespace torch_pjrt::ops
