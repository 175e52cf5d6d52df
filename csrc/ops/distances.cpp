// Distances between the rows of matrices.
#include <cmath>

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

Op cross_distances(Call& call) {
  const Op difference = differences(call.widened("x1"), call.widened("x2"));
  return norm_of(difference, {difference.rank() - 1}, call.number("p"));
}

Op cross_distances_backward(Call& call) {
  if (call.type_of(0).numel() == 0) return call.builder().integer(0);
  const Op difference = differences(call.widened("x1"), call.widened("x2"));
  return sum_of(through_norm(difference, call.widened(0), call.widened("cdist"), call.number("p")),
                {difference.rank() - 2});
}

// The two rows of each pair, in the order of the upper triangle.
struct Pairs {
  explicit Pairs(Op x) {
    hlo::Builder& builder = x.builder();
    const Op n = builder.integer(x.dim(0));
    const auto start_of = [&](Op row) { return row * (2 * n - row - 1) / 2; };
    const Op pair = positions(builder, {x.dim(0) * (x.dim(0) - 1) / 2}, 0);
    first = insertion_points(start_of(positions(builder, {x.dim(0)}, 0)), pair, true) - 1;
    second = pair - start_of(first) + first + 1;
    difference = taken_along(x, 0, first) - taken_along(x, 0, second);
  }

  Op first;
  Op second;
  Op difference;
};

Op pair_distances_backward(Call& call) {
  const Op x = call.widened("self");
  const Pairs pairs(x);
  const Op grad =
      through_norm(pairs.difference, call.widened(0), call.widened("pdist"), call.number("p"));
  const Op pushed =
      scattered_along(full(call.builder(), x.type(), 0), 0, pairs.first, grad, std::plus<>());
  return scattered_along(pushed, 0, pairs.second, -grad, std::plus<>());
}

}  // namespace

void add_distances(Table& table) {
  table.add("_cdist_forward", cross_distances);
  table.add("_cdist_backward", cross_distances_backward);
  table.add("_pdist_forward", [](Call& call) {
    return norm_of(Pairs(call.widened("self")).difference, {1}, call.number("p"));
  });
  table.add("_pdist_backward", pair_distances_backward);
}

}  // namespace torch_pjrt::ops
