// Ops that read or write at positions held in a tensor. Every index is checked.
#include <algorithm>

#include "ops/common.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

Op overwrite(Op /*old*/, Op fresh) { return fresh; }

// The order of axes that brings `axes` to the front.
Dims fronting(const Dims& axes, int64_t rank) { return joined(axes, other_axes(rank, axes)); }

Op from_either_end(Op indices, int64_t size) {
  return select(indices < 0, indices + indices.builder().integer(size), indices);
}

Op rows_at(Call& call, Op x, Op indices) {
  return gather(x, coordinates({call.checked_indices(indices, x.dim(0))}));
}

Op embedding_backward(Call& call) {
  const Op indices = call.checked_indices(flatten(call.tensor("indices")), call.result().dims[0]);
  const Op places = coordinates({indices});
  Op grad = reshape(call.widened("grad_output"), {indices.numel(), call.result().dims[1]});
  const auto summed = [&](Op rows) {
    const Op zeros = full(call.builder(), {rows.dtype(), {call.result().dims[0], rows.dim(1)}}, 0);
    return scatter(zeros, places, rows, std::plus<>());
  };
  if (call.flag("scale_grad_by_freq")) {
    grad = grad / gather(summed(full(call.builder(), {grad.dtype(), places.dims()}, 1)), places);
  }
  if (call.integer("padding_idx") >= 0) {
    grad = select(eq(places, call.tensor("padding_idx")), 0, grad);
  }
  return summed(grad);
}

Op index_select(Call& call) {
  const Op x = at_least_1d(call.tensor("self"));
  const Dims order = fronting({call.axis("dim", x.rank())}, x.rank());
  return transpose(rows_at(call, transpose(x, order), flatten(call.tensor("index"))),
                   inverse_permutation(order));
}

Op index_write(Call& call, const hlo::Combine& combine) {
  const Op x = at_least_1d(call.tensor("self"));
  const Dims order = fronting({call.axis("dim", x.rank())}, x.rank());
  Op indices = flatten(call.tensor("index", DType::kI64));
  if (call.has("value")) indices = from_either_end(indices, x.dim(order[0]));
  indices = call.checked_indices(indices, x.dim(order[0]));
  Dims dims = x.dims();
  dims[order[0]] = indices.numel();
  const Op source = scaled(call, "alpha", call.tensor(3, x.dtype()));
  const Op updates = transpose(broadcast_to(source, dims), order);
  return transpose(scatter(transpose(x, order), coordinates({indices}), updates, combine),
                   inverse_permutation(order));
}

Op places_along(Call& call, Op x) {
  const int64_t axis = call.axis("dim", x.rank());
  return coordinates_along(call.checked_indices(at_least_1d(call.tensor("index")), x.dim(axis)),
                           axis);
}

Op gather_along(Call& call) {
  const Op x = at_least_1d(call.tensor("self"));
  return gather(x, places_along(call, x));
}

Op scatter_along(Call& call, const hlo::Combine& combine) {
  const Op x = at_least_1d(call.tensor("self"));
  if (call.type_of("index").numel() == 0) return x;
  const Op places = places_along(call, x);
  const Dims dims = pick(places.dims(), range(0, x.rank()));
  const Op source = call.tensor(3, x.dtype());
  const Op updates =
      source.rank() == 0 ? broadcast_to(source, dims) : slice(source, Dims(x.rank(), 0), dims);
  return scatter(x, places, updates, combine);
}

// NumPy's indexing of `x` by a list of integer arrays.
struct AdvancedIndex {
  AdvancedIndex(Call& call, Op x) {
    const Operands& list = call.list("indices");
    Dims axes;
    Ops indices;
    Dims dims;
    for (int64_t axis = 0; axis < std::ssize(list); ++axis) {
      const std::optional<Operand>& operand = list[axis];
      if (!operand) continue;
      const Op given = convert(call.tensor(*operand), DType::kI64);
      axes.push_back(axis);
      indices.push_back(call.checked_indices(from_either_end(given, x.dim(axis)), x.dim(axis)));
      dims = hlo::broadcast_dims(dims, given.dims());
    }
    for (Op& index : indices) index = broadcast_to(index, dims);
    places = coordinates(indices);
    input_order = fronting(axes, x.rank());
    gathered = joined(dims, pick(x.dims(), other_axes(x.rank(), axes)));
    // Indexed axes that are neighbours leave their result in their place; others at the front.
    const int64_t place = axes.back() - axes.front() + 1 == std::ssize(axes) ? axes.front() : 0;
    result_order = fronting(range(place, place + std::ssize(dims)), std::ssize(gathered));
  }

  Op places;
  Dims input_order;
  Dims gathered;
  Dims result_order;
};

Op index(Call& call) {
  const Op x = call.tensor("self");
  const AdvancedIndex at(call, x);
  return transpose(gather(transpose(x, at.input_order), at.places),
                   inverse_permutation(at.result_order));
}

bool has_mask(const Signature& call) {
  return std::ranges::any_of(call.list("indices"), [](const std::optional<Operand>& operand) {
    return operand && size_of(operand->type.dtype) == 1;
  });
}

// The number of elements that a mask selects is not known yet, but one value suits any number.
bool fills_mask(const Signature& call) {
  return has_mask(call) && call.list("indices").size() == 1 && call.type_of("values").numel() == 1;
}

Op index_put(Call& call) {
  const Op x = call.tensor("self");
  const hlo::Combine combine = call.flag("accumulate") ? hlo::Combine(std::plus<>()) : overwrite;
  Op values = call.tensor("values", x.dtype());
  if (const std::optional<Operand>& first = call.list("indices")[0]; first && fills_mask(call)) {
    const Op mask = convert(call.tensor(*first), DType::kBool);
    return select(broadcast_in_dim(mask, x.dims(), range(0, mask.rank())),
                  combine(x, reshape(values, {})), x);
  }
  const AdvancedIndex at(call, x);
  const Dims dims = pick(at.gathered, inverse_permutation(at.result_order));
  const int64_t surplus = std::max<int64_t>(values.rank() - std::ssize(dims), 0);
  values = broadcast_to(reshape(values, pick(values.dims(), range(surplus, values.rank()))), dims);
  return transpose(
      scatter(transpose(x, at.input_order), at.places, transpose(values, at.result_order), combine),
      inverse_permutation(at.input_order));
}

}  // namespace

void add_indexing(Table& table) {
  const Traits complex{.complex = true};
  table.add(
      "embedding",
      [](Call& call) { return rows_at(call, call.tensor("weight"), call.tensor("indices")); },
      complex);
  table.add("embedding_dense_backward", embedding_backward);
  table.add("index_select", index_select, complex);
  table.add("index_add", [](Call& call) { return index_write(call, std::plus<>()); }, complex);
  table.add(
      "index_copy index_fill.int_Scalar index_fill.int_Tensor",
      [](Call& call) { return index_write(call, overwrite); }, complex);
  table.add("gather", gather_along, complex);
  table.add(
      "scatter.src scatter.value", [](Call& call) { return scatter_along(call, overwrite); },
      complex);
  table.add("scatter_add", [](Call& call) { return scatter_along(call, std::plus<>()); }, complex);
  table.add("index.Tensor", index, {.complex = true, .accepts = std::not_fn(has_mask)});
  table.add("index_put _index_put_impl", index_put,
            {.complex = true,
             .accepts = [](const Signature& call) { return !has_mask(call) || fills_mask(call); }});
}

}  // namespace torch_pjrt::ops
