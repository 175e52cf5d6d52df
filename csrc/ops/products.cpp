// Products of matrices and vectors.
#include "ops/common.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

// The product of the arguments at `first` and after it: batches, matrices or vectors.
Op product_at(Call& call, int first) {
  const Op a = call.tensor(first);
  const Op b = call.tensor(first + 1);
  if (b.rank() == 1) return dot_general(a, b, {a.rank() - 1}, {0});
  // XLA cancels this transposition against the one that reading the view made.
  const bool turn_a = call.operand(first).column_major;
  const bool turn_b = call.operand(first + 1).column_major;
  return product_along(turn_a ? transposed(a) : a, a.rank() - (turn_a ? 2 : 1),
                       turn_b ? transposed(b) : b, b.rank() - (turn_b ? 1 : 2));
}

// With a beta of zero `self` is ignored, NaN and all.
Op add_to_self(Call& call, Op product) {
  product = scaled(call, "alpha", product);
  const Op self = call.tensor("self", product.dtype());
  if (call.tensor("beta").known_integer() == 1) return product + self;
  const Op beta = call.tensor("beta", product.dtype());
  return select(eq(beta, 0), product, product + beta * self);
}

Op add_outer_product(Call& call) {
  return add_to_self(call, with_last_axis(promoted(call, "vec1")) * promoted(call, "vec2"));
}

}  // namespace

void add_products(Table& table) {
  const Traits complex{.complex = true};
  table.add("mm bmm mv dot", [](Call& call) { return product_at(call, 0); }, complex);
  table.add(
      "addmm baddbmm addmv", [](Call& call) { return add_to_self(call, product_at(call, 1)); },
      complex);
  table.add(
      "addbmm",
      [](Call& call) {
        return add_to_self(call, dot_general(call.tensor(1), call.tensor(2), {0, 2}, {0, 1}));
      },
      complex);
  table.add("addr", add_outer_product, complex);
}

}  // namespace torch_pjrt::ops
