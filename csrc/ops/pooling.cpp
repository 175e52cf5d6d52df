// Pooling over the last two axes.
#include <algorithm>

#include "ops/common.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

constexpr int64_t kSpatial = 2;

// The windows that take an array of shape `input` to one of shape `output`.
struct Pooling {
  Pooling(const Call& call, Dims input_dims, Dims output_dims)
      : input(std::move(input_dims)),
        output(std::move(output_dims)),
        leading(std::ssize(input) - kSpatial) {
    const auto per_axis = [&](Name name, int64_t otherwise) {
      Dims values = joined(Dims(leading, otherwise), call.integers(name, kSpatial));
      values.resize(input.size(), otherwise);
      return values;
    };
    sizes = per_axis("kernel_size", 1);
    window.strides = call.integers("stride").empty() ? sizes : per_axis("stride", 1);
    window.low = per_axis("padding", 0);
    window.window_dilation = per_axis("dilation", 1);
    for (size_t i = 0; i < input.size(); ++i) {
      const int64_t reach =
          (output[i] - 1) * window.strides[i] + (sizes[i] - 1) * window.window_dilation[i] + 1;
      window.high.push_back(std::max<int64_t>(reach - input[i] - window.low[i], 0));
    }
  }

  // Whether the windows lie side by side from the corner on, with no gap or overlap.
  bool tiles() const {
    const Dims none(input.size(), 0);
    return window.strides == sizes && product(window.window_dilation) == 1 && window.low == none &&
           window.high == none;
  }

  Dims input;
  Dims output;
  int64_t leading;
  Dims sizes;
  hlo::Window window;
};

// Each element's position in its plane, which is what max pooling reports.
Op plane_positions(hlo::Builder& builder, const Dims& dims) {
  const Dims plane = pick(dims, range(std::ssize(dims) - kSpatial, std::ssize(dims)));
  return broadcast_to(reshape(positions(builder, {product(plane)}, 0, DType::kI32), plane), dims);
}

// Repeats each element over its tile, and pads with `filler` up to the input's shape.
Op spread_over_tiles(Op x, const Pooling& pooling, double filler) {
  Dims split;
  Dims axes;
  Dims covered;
  Dims rest;
  for (int64_t i = 0; i < x.rank(); ++i) {
    axes.push_back(std::ssize(split));
    split.insert(split.end(), {x.dim(i), pooling.sizes[i]});
    covered.push_back(x.dim(i) * pooling.sizes[i]);
    rest.push_back(pooling.input[i] - covered[i]);
  }
  return pad(reshape(broadcast_in_dim(x, split, axes), covered),
             x.builder().real(filler, x.dtype()), Dims(x.rank(), 0), rest);
}

// Of two pairs of a value and its position: the larger, else a NaN, else the earlier.
Ops larger(const Ops& pair) {
  const Op a = pair[0];
  const Op b = pair[2];
  const Op second = (b > a) | is_nan(b) | (eq(a, b) & (pair[3] < pair[1]));
  return {select(second, b, a), select(second, pair[3], pair[1])};
}

// As reduce_window, but with a strided slice for each place in the window, which XLA vectorizes.
Ops reduce_unrolled(const Ops& arrays, const Ops& identities, const Pooling& pooling) {
  const hlo::Window& window = pooling.window;
  Ops best;
  for (int64_t place = 0; place < product(pooling.sizes); ++place) {
    Dims starts(pooling.leading, 0);
    starts.insert(starts.end(), {place / pooling.sizes.back(), place % pooling.sizes.back()});
    Dims limits;
    for (size_t i = 0; i < starts.size(); ++i) {
      starts[i] *= window.window_dilation[i];
      limits.push_back(starts[i] + (pooling.output[i] - 1) * window.strides[i] + 1);
    }
    for (size_t i = 0; i < arrays.size(); ++i) {
      best.push_back(slice(pad(arrays[i], identities[i], window.low, window.high), starts, limits,
                           window.strides));
    }
    if (place != 0) best = larger(best);
  }
  return best;
}

Results max_pool(Call& call) {
  constexpr int64_t kLargestUnrolled = 4;
  const Op x = call.widened("self");
  const Pooling pooling(call, x.dims(), call.result().dims);
  hlo::Builder& builder = call.builder();
  const Ops arrays = {x, plane_positions(builder, x.dims())};
  const Ops identities = {lowest(builder, x.dtype()), highest(builder, DType::kI32)};
  const Ops best = product(pooling.sizes) <= kLargestUnrolled
                       ? reduce_unrolled(arrays, identities, pooling)
                       : reduce_window(arrays, identities, pooling.sizes, pooling.window, larger);
  return {best[0], best[1]};
}

Op max_pool_backward(Call& call) {
  const Op grad = call.widened("grad_output");
  const Op indices = call.tensor("indices", DType::kI32);
  const Pooling pooling(call, call.result().dims, grad.dims());
  hlo::Builder& builder = call.builder();
  if (pooling.tiles()) {
    return select(
        eq(spread_over_tiles(indices, pooling, -1), plane_positions(builder, pooling.input)),
        spread_over_tiles(grad, pooling, 0), 0);
  }
  const int64_t planes = product(pick(grad.dims(), range(0, pooling.leading)));
  const Dims rows = {planes, grad.numel() / planes};
  const Op zeros = full(builder, {grad.dtype(), {planes, product(pooling.input) / planes}}, 0);
  return scatter(zeros, coordinates_along(convert(reshape(indices, rows), DType::kI64), 1),
                 reshape(grad, rows), std::plus<>());
}

// What each window's sum is divided by.
Op window_divisors(Call& call, const Pooling& pooling, DType dtype) {
  if (call.has("divisor_override")) return call.tensor("divisor_override", dtype);
  hlo::Builder& builder = call.builder();
  Op counts = builder.integer(1);
  for (int64_t i = pooling.leading; i < std::ssize(pooling.input); ++i) {
    const int64_t margin = call.flag("count_include_pad") ? pooling.window.low[i] : 0;
    const Op start =
        positions(builder, {pooling.output[i]}, 0) * builder.integer(pooling.window.strides[i]) -
        builder.integer(pooling.window.low[i]);
    const Op end = minimum(start + builder.integer(pooling.sizes[i]),
                           builder.integer(pooling.input[i] + margin));
    counts = counts *
             along(end - maximum(start, builder.integer(-margin)), i - pooling.leading, kSpatial);
  }
  return convert(counts, dtype);
}

Op avg_pool(Call& call) {
  const Op x = call.widened("self");
  const Pooling pooling(call, x.dims(), call.result().dims);
  return sum_window(x, pooling.sizes, pooling.window) / window_divisors(call, pooling, x.dtype());
}

Op avg_pool_backward(Call& call) {
  const Op grad = call.widened("grad_output");
  const Pooling pooling(call, call.result().dims, grad.dims());
  const Op shares = grad / window_divisors(call, pooling, grad.dtype());
  if (pooling.tiles()) return spread_over_tiles(shares, pooling, 0);
  Dims low;
  Dims high;
  Dims interior;
  for (int64_t i = 0; i < grad.rank(); ++i) {
    const int64_t stride = pooling.window.strides[i];
    low.push_back(pooling.sizes[i] - 1 - pooling.window.low[i]);
    high.push_back(pooling.input[i] - 1 + pooling.window.low[i] - stride * (grad.dim(i) - 1));
    interior.push_back(stride - 1);
  }
  return sum_window(pad(shares, call.builder().real(0, grad.dtype()), low, high, interior),
                    pooling.sizes, {});
}

// Row i holds the weight of each of `inputs` in adaptive window i of `outputs`.
Op adaptive_weights(hlo::Builder& builder, int64_t inputs, int64_t outputs, DType dtype) {
  const Op window = positions(builder, {outputs, inputs}, 0);
  const Op input = positions(builder, {outputs, inputs}, 1);
  const Op start = window * builder.integer(inputs) / builder.integer(outputs);
  const Op end = ((window + 1) * builder.integer(inputs) - 1) / builder.integer(outputs) + 1;
  return select((input >= start) & (input < end), 1 / convert(end - start, dtype), 0);
}

// Not a matrix product, through whose zeros a NaN would spread to every window.
Op adaptive_average(Call& call, bool backward) {
  Op x = call.widened(0);
  const int64_t axis = x.rank() - kSpatial;
  for (int64_t i = 0; i < kSpatial; ++i) {
    const int64_t from = x.dim(axis);
    const int64_t to = call.result().dims[axis + i];
    const Op weights =
        backward ? adaptive_weights(call.builder(), to, from, x.dtype())
                 : transpose(adaptive_weights(call.builder(), from, to, x.dtype()), {1, 0});
    const Op spread = reshape(weights, {from, 1, to});
    x = sum_of(select(spread > 0, reshape(x, joined(x.dims(), {1})) * spread, 0), {axis});
  }
  return x;
}

}  // namespace

void add_pooling(Table& table) {
  table.add("max_pool2d_with_indices", max_pool);
  table.add("max_pool2d_with_indices_backward", max_pool_backward);
  table.add("avg_pool2d", avg_pool);
  table.add("avg_pool2d_backward", avg_pool_backward);
  table.add("_adaptive_avg_pool2d", [](Call& call) { return adaptive_average(call, false); });
  table.add("_adaptive_avg_pool2d_backward",
            [](Call& call) { return adaptive_average(call, true); });
}

}  // namespace torch_pjrt::ops
