// Pooling in fixed windows, over the last two or three axes.
#include <algorithm>
#include <utility>

#include "base/text.h"
#include "cpu/kernels.h"
#include "ops/common.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

// The windows that take an array of shape `input` to one of shape `output`.
struct Pooling {
  Pooling(const Call& call, Dims input_dims, Dims output_dims)
      : input(std::move(input_dims)),
        output(std::move(output_dims)),
        spatial(call.spatial_rank),
        leading(std::ssize(input) - spatial) {
    const auto per_axis = [&](Name name, int64_t otherwise) {
      Dims values = joined(Dims(leading, otherwise), call.integers(name, spatial));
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

  // A lone window that reaches past the input is cut short. Models pool globally with huge ones.
  Pooling clipped() const {
    Pooling shorter = *this;
    for (size_t i = 0; i < input.size(); ++i) {
      if (output[i] != 1 || window.high[i] == 0) continue;
      shorter.sizes[i] -= std::exchange(shorter.window.high[i], 0);
      shorter.window.strides[i] = shorter.sizes[i];
    }
    return shorter;
  }

  // Whether the windows lie side by side from the corner on, with no gap or overlap.
  bool tiles() const {
    const Dims none(input.size(), 0);
    return window.strides == sizes && product(window.window_dilation) == 1 && window.low == none &&
           window.high == none;
  }

  // The first place of a window that is not before the input. It may be after it.
  int64_t first_place(int64_t axis, int64_t index) const {
    const int64_t dilation = window.window_dilation[axis];
    const int64_t start = index * window.strides[axis] - window.low[axis];
    return start >= 0 ? start : (start % dilation + dilation) % dilation;
  }

  // A dilated window can step over a short input.
  bool has_empty_windows() const {
    for (int64_t axis = leading; axis < std::ssize(input); ++axis) {
      for (int64_t i = 0; i < output[axis]; ++i) {
        if (first_place(axis, i) >= input[axis]) return true;
      }
    }
    return false;
  }

  Dims input;
  Dims output;
  int64_t spatial;
  int64_t leading;
  Dims sizes;
  hlo::Window window;
};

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

// As reduce_window, but with a strided slice for each place in the window, which XLA vectorizes.
Ops reduce_unrolled(const Ops& arrays, const Ops& identities, const Pooling& pooling) {
  const hlo::Window& window = pooling.window;
  Ops best;
  for (int64_t place = 0; place < product(pooling.sizes); ++place) {
    Dims starts;
    Dims limits;
    int64_t inner = product(pooling.sizes);
    for (size_t i = 0; i < pooling.sizes.size(); ++i) {
      inner /= pooling.sizes[i];
      starts.push_back(place / inner % pooling.sizes[i] * window.window_dilation[i]);
      limits.push_back(starts[i] + (pooling.output[i] - 1) * window.strides[i] + 1);
    }
    for (size_t i = 0; i < arrays.size(); ++i) {
      best.push_back(slice(pad(arrays[i], identities[i], window.low, window.high), starts, limits,
                           window.strides));
    }
    if (place != 0) best = pooled_maximum(best);
  }
  return best;
}

Ops tuned_max_pool(Op x, const Pooling& pooling) {
  const Dims last = {x.rank() - 2, x.rank() - 1};
  const Dims planes = {x.numel() / product(pick(x.dims(), last))};
  const hlo::Window& window = pooling.window;
  Dims config;
  for (const Dims& each : {pooling.sizes, window.strides, window.low, window.window_dilation})
    config = joined(config, pick(each, last));
  const Dims dims = joined(planes, pick(pooling.output, last));
  return cpu::kMaxPool.lower({reshape(x, joined(planes, pick(x.dims(), last)))}, config,
                             {{DType::kF32, dims}, {DType::kI32, dims}});
}

Ops plain_max_pool(Op x, const Pooling& pooling) {
  constexpr int64_t kLargestUnrolled = 4;
  hlo::Builder& builder = x.builder();
  const Ops arrays = {x, plane_positions(builder, x.dims(), pooling.leading)};
  const Ops identities = {lowest(builder, x.dtype()), highest(builder, DType::kI32)};
  return product(pooling.sizes) <= kLargestUnrolled
             ? reduce_unrolled(arrays, identities, pooling)
             : reduce_window(arrays, identities, pooling.sizes, pooling.window, pooled_maximum);
}

Results max_pool(Call& call) {
  const Op x = call.widened("self");
  const Pooling pooling(call, x.dims(), call.result().dims);
  const Ops best = is_for_kernels(x) && pooling.spatial == 2 ? tuned_max_pool(x, pooling)
                                                             : plain_max_pool(x, pooling);
  if (!pooling.has_empty_windows()) return {best[0], best[1]};
  // For those the CPU gives the lowest value, and the place where its search would have begun.
  hlo::Builder& builder = call.builder();
  Op is_empty = builder.integer(0, DType::kBool);
  Op place = builder.integer(0);
  for (int64_t axis = pooling.leading; axis < x.rank(); ++axis) {
    Dims firsts;
    for (int64_t i = 0; i < pooling.output[axis]; ++i)
      firsts.push_back(pooling.first_place(axis, i));
    const Op first = along(builder.integers(firsts), axis, x.rank());
    is_empty = is_empty | (first >= builder.integer(x.dim(axis)));
    place = place * builder.integer(x.dim(axis)) + first;
  }
  return {select(is_empty, lowest(builder, x.dtype()), reshape(best[0], pooling.output)),
          select(is_empty, convert(place, DType::kI32), reshape(best[1], pooling.output))};
}

// Puts each of `values` in the place in its plane that `indices` names, or adds it there.
Op unpooled(Call& call, Op values, Op indices, bool adds) {
  const int64_t planes = product(pick(values.dims(), range(0, values.rank() - call.spatial_rank)));
  const int64_t places = call.result().numel() / planes;
  const Dims rows = {planes, values.numel() / planes};
  indices = call.checked_indices(reshape(indices, rows), places);
  const Type type{values.dtype(), {planes, places}};
  if (adds && is_for_kernels(values)) {
    return cpu::kUnpool.lower({reshape(values, rows), convert(indices, DType::kI32)}, {},
                              {type})[0];
  }
  return scatter(full(call.builder(), type, 0), coordinates_along(indices, 1),
                 reshape(values, rows), adds ? hlo::Combine(std::plus<>()) : overwrite);
}

Op sum_unpooled(Call& call) {
  return unpooled(call, call.widened(0), call.tensor("indices"), true);
}

Op max_pool_backward(Call& call) {
  const Op grad = call.widened("grad_output");
  const Pooling pooling(call, call.result().dims, grad.dims());
  if (pooling.has_empty_windows()) {  // The place of one may be beyond its plane.
    const Op indices = call.tensor("indices");
    const Dims plane = pick(pooling.input, range(pooling.leading, grad.rank()));
    const Op is_inside = indices < call.builder().integer(product(plane));
    return unpooled(call, select(is_inside, grad, 0), select(is_inside, indices, 0), true);
  }
  if (is_for_kernels(grad) || !pooling.tiles()) return sum_unpooled(call);
  return select(eq(spread_over_tiles(call.tensor("indices", DType::kI32), pooling, -1),
                   plane_positions(call.builder(), pooling.input, pooling.leading)),
                spread_over_tiles(grad, pooling, 0), 0);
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
    counts = counts * along(end - maximum(start, builder.integer(-margin)), i - pooling.leading,
                            pooling.spatial);
  }
  return convert(counts, dtype);
}

Op avg_pool(Call& call) {
  const Op x = call.widened("self");
  const Pooling pooling(call, x.dims(), call.result().dims);
  const Pooling summed = pooling.clipped();
  return sum_window(x, summed.sizes, summed.window) / window_divisors(call, pooling, x.dtype());
}

Op avg_pool_backward(Call& call) {
  const Op grad = call.widened("grad_output");
  const Pooling given(call, call.result().dims, grad.dims());
  const Op shares = grad / window_divisors(call, given, grad.dtype());
  const Pooling pooling = given.clipped();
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

}  // namespace

void add_pooling(Table& table) {
  for (const int64_t rank : {2, 3}) {
    const auto add = [&](const char* name, const char* suffix, const Lower& lower) {
      table.add(str_cat(name, rank, 'd', suffix), lower,
                {.spatial_rank = rank, .derives_sizes = true});
    };
    add("max_pool", "_with_indices", max_pool);
    add("max_pool", "_with_indices_backward", max_pool_backward);
    add("adaptive_max_pool", "_backward", sum_unpooled);
    add("fractional_max_pool", "_backward", sum_unpooled);
    add("max_unpool", "",
        [](Call& call) { return unpooled(call, call.tensor(0), call.tensor("indices"), false); });
    add("avg_pool", "", avg_pool);
    add("avg_pool", "_backward", avg_pool_backward);
  }
}

}  // namespace torch_pjrt::ops
