#include "hlo/algorithms.h"

#include <algorithm>

#include "base/text.h"
#include "hlo/elementwise.h"

namespace torch_pjrt::hlo {
namespace {

std::vector<Type> types_of(const Ops& values) {
  std::vector<Type> types;
  for (Op value : values) types.push_back(value.type());
  return types;
}

Op word(Op like, uint64_t bits) {
  return like.builder().integer(static_cast<int64_t>(bits), DType::kU64);
}

const char* truth(bool value) { return value ? "true" : "false"; }

// XLA expands calls of these names itself, on every backend.
Ops builtin(std::string_view name, const Ops& operands, const std::vector<Type>& results) {
  return operands[0].builder().emit_many("stablehlo.custom_call", operands, results,
                                         str_cat("call_target_name = \"", name, '"'));
}

// A matrix's elements with their rows and columns, for the portable forms of the two calls below.
struct Matrices {
  explicit Matrices(Op a)
      : row_axis(a.rank() - 2),
        rows(iota(a.builder(), {DType::kI64, a.dims()}, row_axis)),
        columns(iota(a.builder(), {DType::kI64, a.dims()}, row_axis + 1)) {}

  Op down_columns(Op x) const { return keep_axes(reduce_sum(x, {row_axis}), {row_axis}); }
  // It fills every column.
  Op column(Op a, Op k) const {
    return keep_axes(reduce_sum(select(eq(columns, k), a, 0), {row_axis + 1}), {row_axis + 1});
  }
  // Reflection `k`'s vector, from the column that holds it below the diagonal.
  Op vector(Op stored, Op k) const {
    return select(rows > k, stored, convert(eq(rows, k), stored.dtype()));
  }
  Op reflected(Op a, Op vector, Op scale) const {
    return a - scale * vector * down_columns(conj(vector) * a);
  }

  int64_t row_axis;
  Op rows;
  Op columns;
};

Ops householder_loop(Op a, const Type& scales) {
  Builder& builder = a.builder();
  const Matrices grid(a);
  const auto step = [&](Op k, const Ops& now) {
    const Op x = broadcast_to(grid.column(now[0], k), a.dims());
    const Op top = grid.down_columns(select(eq(grid.rows, k), x, 0));
    const Op below = grid.down_columns(select(grid.rows > k, real(x * conj(x)), 0));
    const Op size = sqrt(real(top * conj(top)) + below);
    const Op stays = eq(below, 0) & eq(top, conj(top));
    const Op diagonal = select(stays, top, convert(select(real(top) < 0, size, -size), a.dtype()));
    const Op scale = select(stays, 0, (diagonal - top) / diagonal);
    const Op vector = grid.vector(select(stays, 0, x / (top - diagonal)), k);
    const Op own = select(grid.rows > k, vector, select(eq(grid.rows, k), diagonal, x));
    const Op rest = select(grid.columns > k, grid.reflected(now[0], vector, conj(scale)), now[0]);
    const Op each = reshape(slice_axis(scale, a.rank() - 1, 0, scales.dims.back()), scales.dims);
    const Op is_own = eq(iota(builder, {DType::kI64, scales.dims}, scales.rank() - 1), k);
    return Ops{select(eq(grid.columns, k), own, rest), select(is_own, each, now[1])};
  };
  return for_loop(builder.integer(scales.dims.back()), {a, full(builder, scales, 0)}, step);
}

Op reflections_loop(Op reflectors, Op scales) {
  Builder& builder = reflectors.builder();
  const Matrices grid(reflectors);
  const int64_t axis = scales.rank() - 1;
  const Op count = builder.integer(scales.dim(axis));
  const auto step = [&](Op done, const Ops& now) {
    const Op k = count - 1 - done;
    const Op is_own = eq(iota(builder, {DType::kI64, scales.dims()}, axis), k);
    const Op scale = keep_axes(reduce_sum(select(is_own, scales, 0), {axis}), {axis, axis + 1});
    return Ops{grid.reflected(now[0], grid.vector(grid.column(reflectors, k), k), scale)};
  };
  return for_loop(count, {convert(eq(grid.rows, grid.columns), reflectors.dtype())}, step)[0];
}

}  // namespace

Ops while_loop(const Ops& state, const std::function<Op(const Ops&)>& goes_on,
               const std::function<Ops(const Ops&)>& step) {
  Builder& builder = state.at(0).builder();
  const std::vector<Type> types = types_of(state);
  const std::string condition =
      builder.region(types, [&](const Ops& now) { return Ops{goes_on(now)}; }, true);
  const std::string body = builder.region(types, step, true);
  return builder.emit_many("stablehlo.while", state, types, "", condition + ", " + body);
}

Ops for_loop(Op count, const Ops& state, const std::function<Ops(Op, const Ops&)>& step) {
  Ops counted = state;
  counted.push_back(count.builder().integer(0));
  counted = while_loop(
      counted, [&](const Ops& now) { return now.back() < count; },
      [&](const Ops& now) {
        Ops next = step(now.back(), Ops(now.begin(), now.end() - 1));
        next.push_back(now.back() + 1);
        return next;
      });
  counted.pop_back();
  return counted;
}

Op map_in_blocks(const Ops& arrays, int64_t axis, int64_t rows, const Type& result,
                 const std::function<Op(const Ops&)>& function) {
  const int64_t all = arrays[0].dim(axis);
  if (rows >= all) return function(arrays);
  Builder& builder = arrays[0].builder();
  const auto step = [&](Op block, const Ops& state) {
    // Slices and updates are clamped alike, so the last block overlaps the one before.
    const auto starts_in = [&](Op x) {
      Ops starts(x.rank(), builder.integer(0));
      starts[axis] = block * builder.integer(rows);
      return starts;
    };
    Ops slices;
    for (Op x : arrays) {
      Dims sizes = x.dims();
      sizes[axis] = rows;
      slices.push_back(dynamic_slice(x, starts_in(x), sizes));
    }
    return Ops{dynamic_update_slice(state[0], function(slices), starts_in(state[0]))};
  };
  return for_loop(builder.integer((all + rows - 1) / rows), {full(builder, result, 0)}, step)[0];
}

Op split_mix_skipped(Op key, Op count) { return key + count * word(key, 0x9e3779b97f4a7c15); }

Op split_mix(Op key, Op places) {
  Op x = split_mix_skipped(key, places);
  x = (x ^ shift_right(x, 30)) * word(key, 0xbf58476d1ce4e5b9);
  x = (x ^ shift_right(x, 27)) * word(key, 0x94d049bb133111eb);
  return x ^ shift_right(x, 31);
}

Ops sort(const Ops& arrays, int64_t axis, const Combine& precedes) {
  std::vector<Type> pairs;
  for (Op x : arrays) pairs.insert(pairs.end(), 2, {x.dtype(), {}});
  Builder& builder = arrays.at(0).builder();
  return builder.emit_many(
      "stablehlo.sort", arrays, types_of(arrays),
      str_cat("dimension = ", axis, " : i64, is_stable = true"),
      builder.region(pairs, [&](const Ops& pair) { return Ops{precedes(pair[0], pair[1])}; }));
}

Ops top_k(Op x, int64_t k) {
  if (x.builder().target.portable) return x.builder().target.expand_top_k(x, k);
  Dims dims = x.dims();
  dims.back() = k;
  return x.builder().emit_many("chlo.top_k", {x}, {{x.dtype(), dims}, {DType::kI32, dims}},
                               str_cat("k = ", k, " : i64"));
}

Op fft(Op x, std::string_view kind, int64_t length) {
  Type type = x.type();
  type.dims.back() = kind == "RFFT" ? length / 2 + 1 : length;
  if (kind == "RFFT") type.dtype = x.dtype() == DType::kF32 ? DType::kC64 : DType::kC128;
  if (kind == "IRFFT") type.dtype = real_of(x.dtype());
  return x.builder().emit("stablehlo.fft", {x}, type,
                          str_cat("fft_type = #stablehlo<fft_type ", kind,
                                  ">, fft_length = ", array_attribute({length})));
}

Op lower_cholesky(Op a) {
  return a.builder().emit("stablehlo.cholesky", {a}, a.type(), "lower = true");
}

Op triangular_solve(Op a, Op b, bool lower, bool unit_diagonal) {
  const auto batch_of = [](Op x) { return pick(x.dims(), range(0, x.rank() - 2)); };
  const Dims batch = broadcast_dims(batch_of(a), batch_of(b));
  a = broadcast_to(a, joined(batch, {a.dim(-2), a.dim(-1)}));
  b = broadcast_to(b, joined(batch, {b.dim(-2), b.dim(-1)}));
  if (b.numel() == 0) return b;
  return a.builder().emit("stablehlo.triangular_solve", {a, b}, b.type(),
                          str_cat("left_side = true, lower = ", truth(lower),
                                  ", unit_diagonal = ", truth(unit_diagonal),
                                  ", transpose_a = #stablehlo<transpose NO_TRANSPOSE>"));
}

Ops householder_factors(Op a) {
  const Dims scales =
      joined(pick(a.dims(), range(0, a.rank() - 2)), {std::min(a.dim(-2), a.dim(-1))});
  if (a.builder().target.portable) return householder_loop(a, {a.dtype(), scales});
  return builtin("Qr", {a}, {a.type(), {a.dtype(), scales}});
}

Op householder_product(Op reflectors, Op scales) {
  if (scales.builder().target.portable) return reflections_loop(reflectors, scales);
  return builtin("ProductOfElementaryHouseholderReflectors", {reflectors, scales},
                 {reflectors.type()})[0];
}

}  // namespace torch_pjrt::hlo
