#include "ops/common.h"

#include <bit>
#include <cmath>

#include "cpu/kernels.h"
#include "hlo/algorithms.h"

namespace torch_pjrt::ops {
namespace {

// A number is not rounded to a half type on its way to float32, as on the CPU.
Op promoted_to(Call& call, Name name, DType dtype) {
  const auto* operand = std::get_if<Operand>(&call.at(name).value);
  const bool is_number = operand == nullptr || operand->is_scalar;
  const Op x =
      convert(is_number ? call.tensor(name) : call.tensor(name, dtype), math_type_of(dtype));
  return is_number && is_float(dtype) ? opaque(x) : x;
}

// Below this a call costs more than it saves, and keeps XLA from fusing.
constexpr int64_t kSmallestTunedReduction = int64_t{1} << 14;

Op tuned_or(Op (*plain)(Op, const Dims&), const cpu::Kernel& kernel, Op x, const Dims& axes) {
  if (!is_for_kernels(x) || x.numel() < kSmallestTunedReduction ||
      product(pick(x.dims(), axes)) < 16) {
    return plain(x, axes);
  }
  Type kept = x.type();
  for (int64_t axis : axes) kept.dims[axis] = 1;
  return reshape(kernel.lower({x}, axes, {kept})[0], pick(x.dims(), other_axes(x.rank(), axes)));
}

// PyTorch's CPU goes in order, in float64. XLA's tree in float32 drifts, and is not monotonic.
Op accumulate_along(Op x, int64_t axis, bool multiplies) {
  hlo::Builder& builder = x.builder();
  if (builder.target.cpu_kernels && x.numel() != 0 &&
      (x.dtype() == DType::kI64 || (is_float(x.dtype()) && !is_half(x.dtype())))) {
    const int64_t outer = product(pick(x.dims(), range(0, axis)));
    const Op lines = reshape(x, {outer, x.dim(axis), x.numel() / outer / x.dim(axis)});
    return reshape(cpu::kScan.lower({lines}, {multiplies ? 1 : 0}, {lines.type()})[0], x.dims());
  }
  DType wide = x.dtype();
  if (builder.target.is_xla_cpu && is_inexact(wide))
    wide = is_complex(wide) ? DType::kC128 : DType::kF64;
  const auto combine = multiplies ? hlo::Combine(std::multiplies<>()) : std::plus<>();
  return convert(scan(convert(x, wide), builder.real(multiplies ? 1 : 0, wide), axis, combine),
                 x.dtype());
}

bool suits_sort_kernel(Op x) { return is_for_kernels(x) && x.dim(-1) <= INT32_MAX; }

Ops sorted_by_kernel(Op x, int64_t count, bool descending) {
  const int64_t rows = x.numel() / x.dim(-1);
  Ops sorted = cpu::kSort.lower({reshape(x, {rows, x.dim(-1)})}, {descending ? 1 : 0},
                                {{DType::kF32, {rows, count}}, {DType::kI64, {rows, count}}},
                                16 * x.dim(-1));
  for (Op& each : sorted) each = reshape(each, replaced(x.dims(), x.rank() - 1, {count}));
  return sorted;
}

// Integers in the order that torch.sort gives, with both zeros equal and NaN last. They are int32
// or uint64, which XLA has long sorted by radix.
Op sort_keys(Op x) {
  if (is_float(x.dtype())) {
    x = convert(x, math_type_of(x.dtype()));
    const DType dtype = x.dtype() == DType::kF32 ? DType::kI32 : DType::kI64;
    const Op size = bitcast(abs(x), dtype);
    x = select(is_nan(x), highest(x.builder(), dtype), select(x < 0, -size, size));
  }
  if (size_of(x.dtype()) < 4) return convert(x, DType::kI32);
  const DType keys = size_of(x.dtype()) == 4 ? DType::kI32 : DType::kU64;
  if (x.dtype() == keys) return x;
  const Op top_bit = x.builder().integer(keys == DType::kI32 ? INT32_MIN : INT64_MIN, keys);
  return bitcast(x, keys) ^ top_bit;
}

// XLA gives a sort to its radix kernels only if the comparison is a bare one of two keys.
Ops sorted_by_keys(Op x, bool descending) {
  const int64_t axis = x.rank() - 1;
  const Op keys = sort_keys(x);
  const Op places = hlo::sort({descending ? ~keys : keys, positions(x.builder(), x.dims(), axis)},
                              axis, [](Op a, Op b) { return a < b; })[1];
  return {gather(x, coordinates_along(places, axis)), places};
}

// The first of the largest keys.
Ops first_by_keys(Op x, bool descending) {
  const int64_t axis = x.rank() - 1;
  const Op keys = descending ? sort_keys(x) : ~sort_keys(x);
  const Op is_first = eq(keys, with_last_axis(reduce_max(keys, {axis})));
  const Op places = with_last_axis(reduce_min(
      select(is_first, positions(x.builder(), x.dims(), axis), highest(x.builder(), DType::kI64)),
      {axis}));
  return {gather(x, coordinates_along(places, axis)), places};
}

}  // namespace

Op promoted(Call& call, Name name) { return promoted_to(call, name, call.common); }

Op promoted_to_float(Call& call, Name name) { return promoted_to(call, name, call.floating); }

Op scaled(Call& call, Name alpha, Op x) {
  if (!call.has(alpha) || call.tensor(alpha).known_integer() == 1) return x;
  return call.tensor(alpha, x.dtype()) * x;
}

Op sigmoid(Op x) { return 1 / (1 + exp(-x)); }

Op lerp(Op start, Op end, Op weight) {
  const Op near_start = abs(weight) < 0.5;
  return select(near_start, start, end) + select(near_start, weight, weight - 1) * (end - start);
}

bool is_for_kernels(Op x) {
  return x.builder().target.cpu_kernels && x.dtype() == DType::kF32 && x.numel() != 0;
}

bool has_channels_last(Op x) {
  return x.rank() > 2 &&
         x.origin().permutation == inverse_permutation(channels_last_order(x.rank()));
}

Dims channels_last_order(int64_t rank) { return joined(joined({0}, range(2, rank)), {1}); }

Op transposed(Op matrices) {
  const int64_t first = matrices.rank() - 2;
  return transpose(matrices, joined(range(0, first), {first + 1, first}));
}

Op sum_of(Op x, const Dims& axes) {
  const Dims kept = pick(x.dims(), other_axes(x.rank(), axes));
  const int64_t rows = product(pick(x.dims(), axes));
  const int64_t columns = product(kept);
  if (is_for_kernels(x) && x.numel() >= kSmallestTunedReduction &&
      axes == range(0, std::ssize(axes)) && cpu::suits_column_sums(rows, columns)) {
    const Op matrix = reshape(x, {rows, columns});
    return reshape(cpu::kColumnSums.lower({matrix}, {}, {{DType::kF32, {columns}}})[0], kept);
  }
  return tuned_or(hlo::reduce_sum, cpu::kSum, x, axes);
}

Op max_of(Op x, const Dims& axes) { return tuned_or(hlo::reduce_max, cpu::kMaximum, x, axes); }

Op mean_of(Op x, const Dims& axes) {
  return sum_of(x, axes) / opaque(x.builder().integer(product(pick(x.dims(), axes)), x.dtype()));
}

Op any_of(Op flags) { return reduce_max(flags, range(0, flags.rank())); }

Op norm_of(Op x, const Dims& axes, double order) {
  x = abs(x);
  if (order == 0) return sum_of(convert(ne(x, 0), x.dtype()), axes);
  // The norm of one element is its size, even where its square would overflow.
  if (order == 1 || product(pick(x.dims(), axes)) == 1) return sum_of(x, axes);
  if (order == 2) return sqrt(sum_of(x * x, axes));
  if (std::isinf(order)) return order > 0 ? maximum(max_of(x, axes), 0) : reduce_min(x, axes);
  return pow(sum_of(pow(x, order), axes), 1 / order);
}

Op scan(Op x, Op identity, int64_t axis, const hlo::Combine& combine) {
  if (x.numel() == 0) return x;
  return hlo::reduce_window({x}, {identity}, replaced(Dims(x.rank(), 1), axis, {x.dim(axis)}),
                            {.low = replaced(Dims(x.rank(), 0), axis, {x.dim(axis) - 1})},
                            [&](const Ops& pair) { return Ops{combine(pair[0], pair[1])}; })[0];
}

Op running_sum(Op x, int64_t axis) { return accumulate_along(x, axis, false); }

Op running_product(Op x, int64_t axis) { return accumulate_along(x, axis, true); }

Ops sorted_with_positions(Op x, bool descending) {
  if (suits_sort_kernel(x)) return sorted_by_kernel(x, x.dim(-1), descending);
  if (x.builder().target.is_accelerator) return sorted_by_keys(x, descending);
  return hlo::sort({x, positions(x.builder(), x.dims(), x.rank() - 1)}, x.rank() - 1,
                   [&](Op a, Op b) {
                     if (descending) std::swap(a, b);
                     return is_float(a.dtype()) ? (a < b) | (is_nan(b) & ~is_nan(a)) : a < b;
                   });
}

Ops first_in_order(Op x, int64_t count, bool descending) {
  if (suits_sort_kernel(x) && count > 0) return sorted_by_kernel(x, count, descending);
  // A GPU has a kernel for the top few, and would sort for more, but not by radix.
  constexpr int64_t kMostOnTop = 16;
  const bool is_accelerator = x.builder().target.is_accelerator;
  if (is_accelerator && count == 1) return first_by_keys(x, descending);
  if (descending && is_float(x.dtype()) && (!is_accelerator || count <= kMostOnTop))
    return hlo::top_k(select(is_nan(x), NAN, x), count);
  Ops sorted = sorted_with_positions(x, descending);
  for (Op& each : sorted) each = slice_axis(each, x.rank() - 1, 0, count);
  return sorted;
}

// A binary search, which fixes one bit of each answer at a time.
Op insertion_points(Op sorted, Op wanted, bool after_equals) {
  hlo::Builder& builder = sorted.builder();
  const Op size = builder.integer(sorted.dim(-1));
  const int bits = std::bit_width(static_cast<uint64_t>(sorted.dim(-1)));
  const Op none = full(builder, {DType::kI64, wanted.dims()}, 0);
  if (bits == 0 || wanted.numel() == 0) return none;
  return hlo::for_loop(builder.integer(bits), {none}, [&](Op bit, const Ops& now) {
    const Op next = now[0] + binary("stablehlo.shift_left", 1, builder.integer(bits - 1) - bit);
    const Op place = minimum(next, size) - 1;
    const Op met = gather(sorted, sorted.rank() == 1 ? with_last_axis(place)
                                                     : coordinates_along(place, place.rank() - 1));
    return Ops{select((next > size) | (after_equals ? met > wanted : met >= wanted), now[0], next)};
  })[0];
}

Dims replaced(Dims dims, int64_t axis, const Dims& sizes) {
  dims.insert(dims.erase(dims.begin() + axis), sizes.begin(), sizes.end());
  return dims;
}

Op at_least_1d(Op x) { return x.rank() == 0 ? flatten(x) : x; }

Op with_last_axis(Op x) { return keep_axes(x, {x.rank()}); }

Op along(Op vector, int64_t axis, int64_t rank) {
  return keep_axes(vector, other_axes(rank, {axis}));
}

Op positions(hlo::Builder& builder, const Dims& dims, int64_t axis, DType dtype) {
  return hlo::iota(builder, {dtype, dims}, axis);
}

Op plane_positions(hlo::Builder& builder, const Dims& dims, int64_t first) {
  const Dims plane = pick(dims, range(first, std::ssize(dims)));
  return broadcast_to(reshape(positions(builder, {product(plane)}, 0, DType::kI32), plane), dims);
}

Ops pooled_maximum(const Ops& pair) {
  const Op a = pair[0];
  const Op b = pair[2];
  const Op second = (b > a) | is_nan(b) | (eq(a, b) & (pair[3] < pair[1]));
  return {select(second, b, a), select(second, pair[3], pair[1])};
}

Op from_either_end(Op indices, int64_t size) {
  return select(indices < 0, indices + indices.builder().integer(size), indices);
}

Op coordinates(const Ops& indices) {
  Ops columns;
  for (Op index : indices) columns.push_back(with_last_axis(index));
  return concatenate(columns, indices.at(0).rank());
}

Op coordinates_along(Op indices, int64_t axis) {
  Ops all;
  for (int64_t i = 0; i < indices.rank(); ++i) {
    all.push_back(i == axis ? indices : positions(indices.builder(), indices.dims(), i));
  }
  return coordinates(all);
}

Op taken_along(Op x, int64_t axis, Op indices) {
  const Dims order = joined({axis}, other_axes(x.rank(), {axis}));
  return transpose(gather(transpose(x, order), with_last_axis(indices)),
                   inverse_permutation(order));
}

Op scattered_along(Op x, int64_t axis, Op indices, Op updates, const hlo::Combine& combine) {
  const Dims order = joined({axis}, other_axes(x.rank(), {axis}));
  return transpose(
      scatter(transpose(x, order), with_last_axis(indices), transpose(updates, order), combine),
      inverse_permutation(order));
}

Op with_rows_added(Op x, Op targets, Op source, Op origins, Op weights) {
  if (!is_for_kernels(x) || source.numel() == 0 || targets.numel() == 0) {
    const Op rows = origins ? taken_along(source, 0, origins) : source;
    return scattered_along(x, 0, targets, weights ? rows * along(weights, 0, rows.rank()) : rows,
                           std::plus<>());
  }
  const auto as_matrix = [](Op rows) {
    return reshape(rows, {rows.dim(0), rows.numel() / rows.dim(0)});
  };
  Ops operands = {
      as_matrix(x), as_matrix(source), convert(targets, DType::kI64),
      origins ? convert(origins, DType::kI64) : positions(x.builder(), targets.dims(), 0)};
  if (weights) operands.push_back(weights);
  return reshape(cpu::kAddRows.lower(operands, {}, {operands[0].type()})[0], x.dims());
}

}  // namespace torch_pjrt::ops
