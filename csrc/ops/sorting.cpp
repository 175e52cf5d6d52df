// Ops that order elements, or search ordered ones. NaN is larger than every number.
#include <bit>
#include <cmath>

#include "hlo/algorithms.h"
#include "ops/common.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

// The rows of "self" along "dim", or all of it as one row, along the last axis.
struct Rows {
  explicit Rows(Call& call)
      : x(call.has("dim") ? at_least_1d(call.widened("self")) : flatten(call.widened("self"))) {
    const Dims axis = {call.has("dim") ? call.axis("dim", x.rank()) : 0};
    const Dims order = joined(other_axes(x.rank(), axis), axis);
    x = transpose(x, order);
    restoring = inverse_permutation(order);
  }

  Results restored(const Ops& both) const {
    return {transpose(both[0], restoring), transpose(both[1], restoring)};
  }

  Op x;
  Dims restoring;
};

Results sort(Call& call) {
  const Rows rows(call);
  return rows.restored(sorted_with_positions(rows.x, call.flag("descending")));
}

Results top_k(Call& call) {
  const Rows rows(call);
  return rows.restored(first_in_order(rows.x, call.integer("k"), call.flag("largest")));
}

// `place` has a last axis of size one.
Results element_at(const Ops& sorted, Op place) {
  const Op places = coordinates_along(place, place.rank() - 1);
  return {gather(sorted[0], places), gather(sorted[1], places)};
}

Op count_in_rows(Op flags) {
  return with_last_axis(reduce_sum(convert(flags, DType::kI64), {flags.rank() - 1}));
}

Results kth_value(Call& call) {
  const Ops sorted = sorted_with_positions(Rows(call).x, false);
  const auto kth = [&](Op x) { return slice_axis(x, x.rank() - 1, call.integer("k") - 1, 1); };
  return {kth(sorted[0]), kth(sorted[1])};
}

// The lower of two middles. Unless NaN is left out, the first one wins.
template <bool kSkipsNan>
Results median(Call& call) {
  const Op x = Rows(call).x;
  if (x.numel() == 0) return convert(call.builder().real(NAN, DType::kF32), x.dtype());
  const Op numbers = count_in_rows(~is_nan(x));
  const Op middle = maximum(numbers - 1, 0) / 2;
  return element_at(
      sorted_with_positions(x, false),
      kSkipsNan ? middle : select(numbers < call.builder().integer(x.dim(-1)), numbers, middle));
}

// The end of the first of the longest runs.
Results mode(Call& call) {
  const Ops sorted = sorted_with_positions(Rows(call).x, false);
  const Op x = sorted[0];
  const int64_t axis = x.rank() - 1;
  hlo::Builder& builder = call.builder();
  const Op place = positions(builder, x.dims(), axis);
  const Op before =
      hlo::concatenate({slice_axis(x, axis, 0, 1), slice_axis(x, axis, 0, x.dim(-1) - 1)}, axis);
  const Op length =
      place - scan(select(eq(x, before), 0, place), builder.integer(0), axis, hlo::maximum);
  const Op is_longest = eq(length, with_last_axis(reduce_max(length, {axis})));
  return element_at(sorted, with_last_axis(reduce_min(
                                select(is_longest, place, highest(builder, DType::kI64)), {axis})));
}

Op search(Call& call, Name sequence) {
  Op sorted = call.tensor(sequence);
  const Op wanted = call.tensor("self");
  const DType dtype = call.common;
  if (call.has("sorter")) {
    const Op order = call.checked_indices(call.tensor("sorter"), sorted.dim(-1));
    sorted = gather(sorted, coordinates_along(order, sorted.rank() - 1));
  }
  return insertion_points(convert(sorted, dtype), convert(wanted, dtype),
                          call.flag("right") || call.text("side") == "right");
}

// Each nonzero element writes its flat position into the row that its rank gives it.
Op nonzero_static(Call& call) {
  const Op x = call.tensor("self", DType::kBool);
  hlo::Builder& builder = call.builder();
  const int64_t count = call.result().dims[0];
  Op flat = full(builder, {DType::kI64, {count + 1}}, -1);
  if (x.numel() != 0) {
    const Op rank = running_sum(convert(flatten(x), DType::kI64), 0) - 1;
    const Op row =
        minimum(select(flatten(x), rank, builder.integer(count)), builder.integer(count));
    flat = scatter(flat, with_last_axis(row), positions(builder, {x.numel()}, 0), overwrite);
  }
  flat = slice_axis(flat, 0, 0, count);
  Ops columns;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const int64_t stride = std::max<int64_t>(product(pick(x.dims(), range(axis + 1, x.rank()))), 1);
    columns.push_back(select(
        flat < 0, call.tensor("fill_value"),
        flat / builder.integer(stride) % builder.integer(std::max<int64_t>(x.dim(axis), 1))));
  }
  return coordinates(columns);
}

Op repeat_interleave(Call& call) {
  const Op repeats = call.tensor("repeats", DType::kI64);
  call.raise_later(any_of(repeats < 0) | ne(reduce_sum(repeats, {0}), call.tensor("size")),
                   "expected repeats that are not negative, and add up to output_size");
  const Op places = insertion_points(running_sum(repeats, 0),
                                     positions(call.builder(), call.result().dims, 0), true);
  return minimum(places, call.builder().integer(repeats.numel() - 1));
}

Op histogram(Call& call) {
  const Op x = flatten(call.tensor("self"));
  hlo::Builder& builder = call.builder();
  Op low = call.tensor("min", x.dtype());
  Op high = call.tensor("max", x.dtype());
  if (call.number("min") == call.number("max") && x.numel() != 0) {
    low = reduce_min(x, {0});
    high = reduce_max(x, {0});
    call.raise_later(~(abs(low) + abs(high) < HUGE_VAL), "expected a finite range of values");
    const Op margin = convert(eq(low, high), x.dtype());
    low = low - margin;
    high = high + margin;
  }
  const Op bins = builder.integer(call.integer("bins"));
  const Op bin =
      convert((x - low) * convert(bins, x.dtype()) / hlo::opaque(high - low), DType::kI64);
  const Op inside = (x >= low) & (x <= high);
  return scatter(full(builder, {DType::kI64, call.result().dims}, 0),
                 with_last_axis(select(inside, minimum(bin, bins - 1), 0)),
                 convert(inside, DType::kI64), std::plus<>());
}

}  // namespace

void add_sorting(Table& table) {
  table.add("sort.stable", sort);
  table.add("topk", top_k);
  table.add("kthvalue", kth_value);
  table.add("median median.dim", median<false>);
  table.add("nanmedian nanmedian.dim", median<true>);
  table.add("mode", mode);
  table.add("searchsorted.Tensor searchsorted.Scalar",
            [](Call& call) { return search(call, "sorted_sequence"); });
  table.add("bucketize.Tensor bucketize.Scalar",
            [](Call& call) { return search(call, "boundaries"); });
  table.add("nonzero_static", nonzero_static, {.complex = true, .derives_sizes = true});
  table.add("torch_pjrt::repeat_interleave", repeat_interleave);
  table.add("histc", histogram, {.static_scalars = {"min", "max"}});
}

}  // namespace torch_pjrt::ops
