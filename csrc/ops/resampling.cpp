// Ops whose every output is a fixed mix of a few inputs, axis by axis: interpolation, padding that
// repeats the input, and adaptive pooling. A gradient sends the same mix the other way.
#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "cpu/kernels.h"
#include "ops/common.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

struct Tap {
  int64_t input;
  double weight;
};
using Mix = std::vector<Tap>;

struct Axis {
  int64_t index;  // Among the spatial ones.
  int64_t inputs;
  int64_t outputs;
};
using MixOf = Mix (*)(const Call&, const Axis&, int64_t output);

// As the CPU rounds a coordinate for this dtype.
double rounded(const Call& call, double value) {
  return call.type_of(0).dtype == DType::kF64 ? value : static_cast<float>(value);
}

double step_of(const Call& call, const Axis& axis) {
  const auto [index, inputs, outputs] = axis;
  if (call.flag("align_corners")) {
    return outputs > 1 ? static_cast<double>(inputs - 1) / static_cast<double>(outputs - 1) : 0;
  }
  const Name scale(
      static_cast<int>(std::ssize(call.arguments) - call.outs - call.spatial_rank + index));
  return call.has(scale) && call.number(scale) > 0
             ? 1 / call.number(scale)
             : static_cast<double>(inputs) / static_cast<double>(outputs);
}

double source_of(const Call& call, const Axis& axis, int64_t output) {
  const double step = rounded(call, step_of(call, axis));
  const auto place = static_cast<double>(output);
  return rounded(call, call.flag("align_corners") ? step * place : step * (place + 0.5) - 0.5);
}

int64_t inside(double input, const Axis& axis) {
  return std::clamp<int64_t>(static_cast<int64_t>(input), 0, axis.inputs - 1);
}

template <bool kExact>
Mix nearest(const Call& call, const Axis& axis, int64_t output) {
  const float place = static_cast<float>(output) + (kExact ? 0.5F : 0);
  return {{inside(std::floor(place * static_cast<float>(step_of(call, axis))), axis), 1}};
}

Mix linear(const Call& call, const Axis& axis, int64_t output) {
  if (axis.inputs == axis.outputs) return {{output, 1}};
  const double source = std::max(source_of(call, axis, output), 0.0);
  const auto first = static_cast<double>(inside(source, axis));
  const double share = std::min(source - first, 1.0);
  return {{inside(first, axis), 1 - share}, {inside(first + 1, axis), share}};
}

double cubic_kernel(double distance, double a) {
  const double d = std::abs(distance);
  if (d <= 1) return ((a + 2) * d - (a + 3)) * d * d + 1;
  return d < 2 ? a * (((d - 5) * d + 8) * d - 4) : 0;
}

Mix cubic(const Call& call, const Axis& axis, int64_t output) {
  const double source = source_of(call, axis, output);
  Mix mix;
  for (const double shift : {-1, 0, 1, 2}) {
    const double input = std::floor(source) + shift;
    mix.push_back({inside(input, axis), cubic_kernel(source - input, -0.75)});
  }
  return mix;
}

// The kernel widens with the step, and its weights are scaled to sum to one.
template <bool kCubic>
Mix antialiased(const Call& call, const Axis& axis, int64_t output) {
  if (axis.inputs == axis.outputs) return {{output, 1}};
  const double step = rounded(call, step_of(call, axis));
  const double width = std::max(step, 1.0);
  const double centre = rounded(call, step * (static_cast<double>(output) + 0.5));
  const double reach = kCubic ? 2 * width : width;
  Mix mix;
  double total = 0;
  for (int64_t i = inside(centre - reach, axis); i <= inside(centre + reach, axis); ++i) {
    const double distance = (static_cast<double>(i) + 0.5 - centre) / width;
    mix.push_back(
        {i, kCubic ? cubic_kernel(distance, -0.5) : std::max(1 - std::abs(distance), 0.0)});
    total += mix.back().weight;
  }
  for (Tap& tap : mix) tap.weight = total != 0 ? tap.weight / total : 0;
  return mix;
}

template <bool kReflects>
Mix padding(const Call& call, const Axis& axis, int64_t output) {
  const int64_t rank = call.spatial_rank;
  const int64_t place = output - call.integers("padding", 2 * rank)[2 * (rank - 1 - axis.index)];
  const int64_t last = axis.inputs - 1;
  const int64_t reflected = last - std::abs(last - std::abs(place));
  return {{std::clamp<int64_t>(kReflects ? reflected : place, 0, last), 1}};
}

Mix adaptive(const Call& /*call*/, const Axis& axis, int64_t output) {
  const int64_t start = output * axis.inputs / axis.outputs;
  const int64_t end = ((output + 1) * axis.inputs - 1) / axis.outputs + 1;
  Mix mix;
  for (int64_t i = start; i < end; ++i) mix.push_back({i, 1 / static_cast<double>(end - start)});
  return mix;
}

// Every output's mix, filled up to one width with taps of no weight.
struct Taps {
  Taps(const Call& call, MixOf mix_of, const Axis& axis)
      : outputs(axis.outputs), skips_zeros(mix_of != linear && mix_of != cubic) {
    std::vector<Mix> mixes;
    for (int64_t i = 0; i < outputs; ++i) mixes.push_back(mix_of(call, axis, i));
    for (const Mix& mix : mixes) width = std::max(width, std::ssize(mix));
    for (Mix& mix : mixes) {
      mix.resize(width, {mix.back().input, 0});
      for (const Tap& tap : mix) {
        inputs.push_back(tap.input);
        weights.push_back(tap.weight);
      }
    }
    repeats = std::ssize(inputs) % axis.inputs == 0 ? std::ssize(inputs) / axis.inputs : 0;
    for (int64_t i = 0; i < std::ssize(inputs) && repeats != 0; ++i) {
      if (inputs[i] != i / repeats) repeats = 0;
    }
  }

  // Puts [outputs, width] in the place of `axis`.
  Op gathered(Op x, int64_t axis) const {
    const Dims dims = replaced(x.dims(), axis, {outputs, width});
    if (repeats == 0) return reshape(taken_along(x, axis, x.builder().integers(inputs)), dims);
    return reshape(broadcast_in_dim(x, replaced(x.dims(), axis, {x.dim(axis), repeats}),
                                    other_axes(x.rank() + 1, {axis + 1})),
                   dims);
  }

  Op scattered(Op x, int64_t axis, int64_t size) const {
    const Dims rest = pick(x.dims(), other_axes(x.rank(), {axis + 1}));
    if (repeats != 0) return sum_of(reshape(x, replaced(rest, axis, {size, repeats})), {axis + 1});
    const Op zeros = full(x.builder(), {x.dtype(), replaced(rest, axis, {size})}, 0);
    return scattered_along(zeros, axis, x.builder().integers(inputs),
                           reshape(x, replaced(rest, axis, {outputs * width})), std::plus<>());
  }

  Op weighted(Op x, int64_t axis) const {
    if (width == 1 && std::ranges::count(weights, 1.0) == outputs) return x;
    const Op factors = reshape(x.builder().reals(weights, x.dtype()),
                               joined({outputs, width}, Dims(x.rank() - axis - 2, 1)));
    return skips_zeros ? select(eq(factors, 0), 0, x * factors) : x * factors;
  }

  // The axis gets `size`, which is that of the inputs if `is_backward`.
  Op by_kernel(Op x, int64_t axis, int64_t size, bool is_backward) const {
    Dims targets;
    Dims origins;
    std::vector<double> factors;
    for (int64_t i = 0; i < std::ssize(inputs); ++i) {
      if (skips_zeros && weights[i] == 0) continue;
      targets.push_back(i / width);
      origins.push_back(inputs[i]);
      factors.push_back(weights[i]);
    }
    if (is_backward) std::swap(targets, origins);
    hlo::Builder& builder = x.builder();
    const int64_t outer = product(pick(x.dims(), range(0, axis)));
    const int64_t inner = x.numel() / outer / x.dim(axis);
    const Ops operands = {reshape(x, {outer, x.dim(axis), inner}), builder.integers(targets),
                          builder.integers(origins), builder.reals(factors, DType::kF32)};
    return reshape(cpu::kResample.lower(operands, {}, {{DType::kF32, {outer, size, inner}}})[0],
                   replaced(x.dims(), axis, {size}));
  }

  int64_t outputs;
  // A NaN spreads through a tap of no weight, so only those that the CPU has too are multiplied.
  bool skips_zeros;
  int64_t width = 0;
  Dims inputs;
  std::vector<double> weights;
  // If not zero, the taps are each input in order, this many times, which needs no gather.
  int64_t repeats;
};

Op resample(Call& call, MixOf mix_of, bool is_backward) {
  Op x = call.widened(0);
  if (x.numel() == 0) return call.builder().real(0, x.dtype());
  const int64_t first = x.rank() - call.spatial_rank;
  // The last axis is the slowest to mix, so that is done where an enlargement is still small.
  Dims axes = range(first, x.rank());
  if (!is_backward) std::ranges::reverse(axes);
  for (const int64_t axis : axes) {
    const int64_t size = call.result().dims[axis];
    const Taps taps(
        call, mix_of,
        {axis - first, is_backward ? size : x.dim(axis), is_backward ? x.dim(axis) : size});
    if (is_for_kernels(x) &&
        (is_backward ? taps.repeats != 1 : taps.repeats == 0 && taps.width > 1)) {
      x = taps.by_kernel(x, axis, size, is_backward);
    } else if (is_backward) {
      const Op shares = broadcast_in_dim(x, replaced(x.dims(), axis, {taps.outputs, taps.width}),
                                         other_axes(x.rank() + 1, {axis + 1}));
      x = taps.scattered(taps.weighted(shares, axis), axis, size);
    } else {
      const Op terms = taps.weighted(taps.gathered(x, axis), axis);
      x = taps.width == 1 ? reshape(terms, replaced(x.dims(), axis, {size}))
                          : sum_of(terms, {axis + 1});
    }
  }
  return x;
}

Results adaptive_max_pool(Call& call) {
  const Op x = call.widened("self");
  const int64_t first = x.rank() - call.spatial_rank;
  hlo::Builder& builder = call.builder();
  Ops best = {x, plane_positions(builder, x.dims(), first)};
  for (int64_t axis = x.rank() - 1; axis >= first; --axis) {
    const Taps taps(call, adaptive, {axis - first, x.dim(axis), call.result().dims[axis]});
    best = hlo::reduce({taps.gathered(best[0], axis), taps.gathered(best[1], axis)},
                       {lowest(builder, x.dtype()), highest(builder, DType::kI32)}, {axis + 1},
                       pooled_maximum);
  }
  return {best[0], best[1]};
}

// `suffix` follows the rank in the op's name.
void add_with_gradient(Table& table, const char* name, int64_t rank, MixOf mix_of, Traits traits,
                       const char* suffix = "") {
  traits.spatial_rank = rank;
  for (const bool is_backward : {false, true}) {
    table.add(
        str_cat(name, rank, 'd', suffix, is_backward ? "_backward" : ""),
        [=](Call& call) { return resample(call, mix_of, is_backward); }, traits);
  }
}

}  // namespace

void add_resampling(Table& table) {
  const Traits picks{.complex = true};
  const Traits pads{.complex = true, .derives_sizes = true, .keeps_memory_format = true};
  const Traits mixes{
      .accepts = [](const Signature& call) { return is_float(call.type_of(0).dtype); }};
  for (const int64_t rank : {1, 2, 3}) {
    add_with_gradient(table, "upsample_nearest", rank, nearest<false>, picks);
    add_with_gradient(table, "_upsample_nearest_exact", rank, nearest<true>, picks);
    add_with_gradient(table, "reflection_pad", rank, padding<true>, pads);
    add_with_gradient(table, "replication_pad", rank, padding<false>, pads);
  }
  add_with_gradient(table, "upsample_linear", 1, linear, mixes);
  add_with_gradient(table, "upsample_bilinear", 2, linear, mixes);
  add_with_gradient(table, "upsample_trilinear", 3, linear, mixes);
  add_with_gradient(table, "upsample_bicubic", 2, cubic, mixes);
  add_with_gradient(table, "_upsample_bilinear", 2, antialiased<false>, mixes, "_aa");
  add_with_gradient(table, "_upsample_bicubic", 2, antialiased<true>, mixes, "_aa");
  for (const int64_t rank : {2, 3}) {
    add_with_gradient(table, "_adaptive_avg_pool", rank, adaptive, mixes);
    table.add(str_cat("adaptive_max_pool", rank, 'd'), adaptive_max_pool, {.spatial_rank = rank});
  }
}

}  // namespace torch_pjrt::ops
