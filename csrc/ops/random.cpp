// Random numbers. Element i of a call is output i of SplitMix64 started from the call's key. That
// is plain arithmetic, so it fuses with its users and gives the same bits on every plugin.
#include <cmath>
#include <numbers>

#include "ops/common.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

Op random_bits(Call& call) {
  const auto constant = [&](uint64_t bits) {
    return call.builder().integer(static_cast<int64_t>(bits), DType::kU64);
  };
  const Op counter = positions(call.builder(), {call.result().numel()}, 0, DType::kU64);
  Op x = call.random_key() + counter * constant(0x9e3779b97f4a7c15);
  x = (x ^ shift_right(x, 30)) * constant(0xbf58476d1ce4e5b9);
  x = (x ^ shift_right(x, 27)) * constant(0x94d049bb133111eb);
  return reshape(x ^ shift_right(x, 31), call.result().dims);
}

int significand_bits(DType dtype) {
  if (dtype == DType::kBF16) return 8;
  if (dtype == DType::kF16) return 11;
  return dtype == DType::kF64 ? 53 : 24;
}

// In [0, 1), and exact in `dtype`.
Op unit_interval(Call& call, DType dtype) {
  const int bits = significand_bits(dtype);
  const Op whole =
      convert(shift_right(random_bits(call), 64 - bits), bits < 32 ? DType::kI32 : DType::kI64);
  return convert(whole, math_type_of(dtype)) * std::ldexp(1.0, -bits);
}

Op uniform(Call& call) {
  const DType dtype = call.result().dtype;
  const double from = call.number("from");
  const double to = call.number("to");
  const Op sample = convert(from + unit_interval(call, dtype) * (to - from), dtype);
  return select(eq(sample, to), from, sample);  // Rounding may have reached the open end.
}

Op normal(Call& call) {
  const DType dtype = math_type_of(call.result().dtype);
  const double half_step = std::ldexp(1.0, -significand_bits(dtype));
  const Op inside_unit_ball = 2 * unit_interval(call, dtype) - (1 - half_step);
  return call.number("mean") +
         call.number("std") * std::numbers::sqrt2 * unary("chlo.erf_inv", inside_unit_ball);
}

Op bernoulli(Call& call, Name chance) {
  const Op p = call.tensor(chance);
  call.raise_later(~((p >= 0) & (p <= 1)), "expected every probability to be in [0, 1]");
  return unit_interval(call, DType::kF32) < convert(p, DType::kF32);
}

Op random_integers(Call& call) {
  const int64_t from = call.has("from") ? call.integer("from") : 0;
  const uint64_t count = static_cast<uint64_t>(call.integer("to")) - static_cast<uint64_t>(from);
  hlo::Builder& builder = call.builder();
  const Op offsets = random_bits(call) % builder.integer(static_cast<int64_t>(count), DType::kU64);
  return bitcast(offsets, DType::kI64) + builder.integer(from);
}

}  // namespace

void add_random(Table& table) {
  table.add("uniform_", uniform);
  table.add("normal_", normal);
  table.add("bernoulli_.float bernoulli_.Tensor", [](Call& call) { return bernoulli(call, "p"); },
            {.riding = {"p"}});
  table.add("bernoulli.out", [](Call& call) { return bernoulli(call, "self"); });
  table.add("random_.from random_.to", random_integers,
            {.accepts = [](const Signature& call) { return call.has("to"); }});
}

}  // namespace torch_pjrt::ops
