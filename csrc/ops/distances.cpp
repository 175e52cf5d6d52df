// Distances between the rows of matrices.
#include <algorithm>
#include <cmath>

#include "hlo/algorithms.h"
#include "ops/common.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

// [batch..., row of a, row of b, feature].
Op differences(Op a, Op b) { return keep_axes(a, {a.rank() - 1}) - keep_axes(b, {b.rank() - 2}); }

// The gradient of the differences, given that of their norms along the last axis.
Op through_norm(Op difference, Op grad, Op distance, double p) {
  const Op direction = unary("stablehlo.sign", difference);
  grad = with_last_axis(grad);
  distance = with_last_axis(distance);
  if (p == 0) return full(grad.builder(), difference.type(), 0);
  if (p == 1) return direction * grad;
  if (std::isinf(p)) return select(eq(abs(difference), distance), direction * grad, 0);
  const Op slope =
      p == 2 ? difference / distance : direction * pow(abs(difference) / distance, p - 1);
  return select(eq(difference, 0), 0, slope * grad);
}

// How many rows of `a` to take at a time, so that their differences from all of `b` stay small.
int64_t rows_at_once(Op a, Op b) {
  constexpr int64_t kMostDifferences = int64_t{1} << 20;
  const auto batch_of = [](Op x) { return pick(x.dims(), range(0, x.rank() - 2)); };
  const int64_t each =
      product(hlo::broadcast_dims(batch_of(a), batch_of(b))) * b.dim(-2) * b.dim(-1);
  return each == 0 ? a.dim(-2) : std::max<int64_t>(kMostDifferences / each, 1);
}

Op all_distances(Op a, Op b, double p, const Dims& dims) {
  a = broadcast_to(a, replaced(dims, std::ssize(dims) - 1, {a.dim(-1)}));
  return hlo::map_in_blocks(
      {a}, a.rank() - 2, rows_at_once(a, b), {a.dtype(), dims},
      [&](const Ops& some) { return norm_of(differences(some[0], b), {a.rank()}, p); });
}

// The gradient of `a`, given that of its distances from `b`.
Op through_distances(Op grad, Op a, Op b, Op distances, double p) {
  a = broadcast_to(a, replaced(grad.dims(), grad.rank() - 1, {a.dim(-1)}));
  return hlo::map_in_blocks(
      {a, grad, distances}, a.rank() - 2, rows_at_once(a, b), a.type(), [&](const Ops& some) {
        return sum_of(through_norm(differences(some[0], b), some[1], some[2], p), {a.rank() - 1});
      });
}

Op cross_distances(Call& call) {
  return all_distances(call.widened("x1"), call.widened("x2"), call.number("p"),
                       call.result().dims);
}

Op cross_distances_backward(Call& call) {
  if (call.type_of(0).numel() == 0) return call.builder().integer(0);
  return through_distances(call.widened(0), call.widened("x1"), call.widened("x2"),
                           call.widened("cdist"), call.number("p"));
}

// Where the pairs of a row with the later ones start, in the order of the upper triangle.
Op first_pair_of(Op row, int64_t rows) {
  return row * (row.builder().integer(2 * rows - 1) - row) / 2;
}

Op pair_distances(Call& call) {
  const Op x = call.widened("self");
  const int64_t rows = x.dim(0);
  const Op pair = positions(call.builder(), call.result().dims, 0);
  const Op starts = first_pair_of(positions(call.builder(), {rows}, 0), rows);
  const int64_t at_once = std::max<int64_t>((int64_t{1} << 20) / std::max<int64_t>(x.dim(1), 1), 1);
  return hlo::map_in_blocks({pair}, 0, at_once, {x.dtype(), pair.dims()}, [&](const Ops& some) {
    const Op first = insertion_points(starts, some[0], true) - 1;
    const Op second = some[0] - first_pair_of(first, rows) + first + 1;
    return norm_of(taken_along(x, 0, first) - taken_along(x, 0, second), {1}, call.number("p"));
  });
}

Op pair_distances_backward(Call& call) {
  const Op x = call.widened("self");
  const int64_t rows = x.dim(0);
  if (rows < 2) return call.builder().integer(0);
  const Op i = positions(call.builder(), {rows, rows}, 0);
  const Op j = positions(call.builder(), {rows, rows}, 1);
  // On the diagonal any pair will do, since the difference is zero.
  const Op pair = maximum(first_pair_of(minimum(i, j), rows) + abs(i - j) - 1, 0);
  const auto square = [&](Op pairs) { return gather(pairs, with_last_axis(pair)); };
  return through_distances(select(eq(i, j), 0, square(call.widened(0))), x, x,
                           square(call.widened("pdist")), call.number("p"));
}

}  // namespace

void add_distances(Table& table) {
  table.add("_cdist_forward", cross_distances);
  table.add("_cdist_backward", cross_distances_backward);
  table.add("_pdist_forward", pair_distances, {.derives_sizes = true});
  table.add("_pdist_backward", pair_distances_backward, {.derives_sizes = true});
}

}  // namespace torch_pjrt::ops
