// Ops that read or write at positions held in a tensor. Every index is checked.
#include <algorithm>
#include <utility>

#include "ops/common.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

// Combines updates into an array, at places that are fixed already.
using Scatter = std::function<Op(Op x, Op updates, const hlo::Combine&)>;

std::pair<hlo::Combine, Op> reduction_named(const std::string& name, hlo::Builder& builder,
                                            DType dtype) {
  if (name == "amax") return {&hlo::maximum, lowest(builder, dtype)};
  if (name == "amin") return {&hlo::minimum, highest(builder, dtype)};
  if (name == "prod" || name == "multiply") return {std::multiplies<>(), builder.real(1, dtype)};
  return {std::plus<>(), builder.real(0, dtype)};
}

// Call::checked_indices for a read, and Call::checked_targets for a write.
using Check = Op (Call::*)(Op, int64_t);

// An op that does not always add may name its reduction in an argument.
Op scatter_with_reduction(Call& call, bool adds, Op x, Op updates, const Scatter& put) {
  const std::string how = adds ? "sum" : call.text("reduce");
  if (how.empty()) return put(x, updates, overwrite);
  hlo::Builder& builder = call.builder();
  const auto [combine, identity] = reduction_named(how, builder, x.dtype());
  const bool with_self = !call.has("include_self") || call.flag("include_self");
  if (!with_self) x = put(x, broadcast_to(identity, updates.dims()), overwrite);
  const Op total = put(x, updates, combine);
  if (how != "mean") return total;
  const Op count = maximum(put(full(builder, x.type(), with_self ? 1 : 0),
                               full(builder, updates.type(), 1), std::plus<>()),
                           1);
  return is_inexact(x.dtype()) ? total / count
                               : total / count - convert(total % count < 0, x.dtype());
}

Op index_select(Call& call) {
  const Op x = at_least_1d(call.tensor("self"));
  const int64_t axis = call.axis("dim", x.rank());
  return taken_along(x, axis, call.checked_indices(flatten(call.tensor("index")), x.dim(axis)));
}

template <bool kAdds>
Op index_write(Call& call) {
  const Op x = at_least_1d(call.widened("self"));
  const int64_t axis = call.axis("dim", x.rank());
  Op indices = flatten(call.tensor("index", DType::kI64));
  if (call.has("value")) indices = from_either_end(indices, x.dim(axis));
  indices = call.checked_targets(indices, x.dim(axis));
  const Op source = scaled(call, "alpha", call.tensor(3, x.dtype()));
  const Op rows = broadcast_to(source, replaced(x.dims(), axis, {indices.numel()}));
  if (kAdds && axis == 0) return with_rows_added(x, indices, rows);
  return scatter_with_reduction(call, kAdds, x, rows,
                                [&](Op into, Op updates, const hlo::Combine& combine) {
                                  return scattered_along(into, axis, indices, updates, combine);
                                });
}

Op places_along(Call& call, Op x, Check check) {
  const int64_t axis = call.axis("dim", x.rank());
  return coordinates_along((call.*check)(at_least_1d(call.tensor("index")), x.dim(axis)), axis);
}

Op gather_along(Call& call) {
  const Op x = at_least_1d(call.tensor("self"));
  return gather(x, places_along(call, x, &Call::checked_indices));
}

// As in message passing, where the index is a column that has been expanded.
bool chooses_whole_rows(const Call& call, Op x) {
  const Operand& index = call.operand("index");
  return x.rank() > 1 && call.axis("dim", x.rank()) == 0 &&
         index.repeated_axes == range(1, x.rank()) &&
         index.type.dims == replaced(x.dims(), 0, {index.type.dims[0]});
}

template <bool kAdds>
Op scatter_along(Call& call) {
  const bool combines = call.has("reduce") || kAdds;
  const Op x = at_least_1d(combines ? call.widened("self") : call.tensor("self"));
  if (call.type_of("index").numel() == 0) return x;
  if (kAdds && chooses_whole_rows(call, x)) {
    const Op index = call.tensor("index");
    const Op column =
        slice(index, Dims(x.rank(), 0), replaced(Dims(x.rank(), 1), 0, {index.dim(0)}));
    return with_rows_added(x, call.checked_targets(flatten(column), x.dim(0)),
                           slice(call.tensor(3, x.dtype()), Dims(x.rank(), 0), index.dims()));
  }
  const Op places = places_along(call, x, &Call::checked_targets);
  const Dims dims = pick(places.dims(), range(0, x.rank()));
  const Op source = call.tensor(3, x.dtype());
  return scatter_with_reduction(
      call, kAdds, x,
      source.rank() == 0 ? broadcast_to(source, dims) : slice(source, Dims(x.rank(), 0), dims),
      [&](Op into, Op updates, const hlo::Combine& combine) {
        return scatter(into, places, updates, combine);
      });
}

hlo::Combine accumulation(const Call& call) {
  return call.flag("accumulate") ? hlo::Combine(std::plus<>()) : overwrite;
}

Op flat_places(Call& call, Check check) {
  const int64_t size = call.type_of("self").numel();
  return (call.*check)(from_either_end(flatten(call.tensor("index")), size), size);
}

Op put(Call& call) {
  return scattered_along(flatten(call.tensor("self")), 0, flat_places(call, &Call::checked_targets),
                         flatten(call.tensor("source")), accumulation(call));
}

Op masked_scatter(Call& call) {
  const Op x = call.tensor("self");
  const Op source = flatten(call.tensor("source"));
  const Op mask = flatten(broadcast_to(call.tensor("mask"), x.dims()));
  const Op taken = running_sum(convert(mask, DType::kI64), 0);
  const Op available = call.builder().integer(source.numel());
  call.raise_later(taken > available, "Number of elements of source < number of ones in mask");
  return select(mask, taken_along(source, 0, maximum(minimum(taken, available) - 1, 0)),
                flatten(x));
}

// The order of axes that brings `axes` to the front.
Dims fronting(const Dims& axes, int64_t rank) { return joined(axes, other_axes(rank, axes)); }

// NumPy's indexing of `x` by a list of integer arrays.
struct AdvancedIndex {
  AdvancedIndex(Call& call, Op x, Check check) {
    const Operands& list = call.list("indices");
    Dims axes;
    Ops indices;
    Dims dims;
    for (int64_t axis = 0; axis < std::ssize(list); ++axis) {
      const std::optional<Operand>& operand = list[axis];
      if (!operand) continue;
      const Op given = convert(call.tensor(*operand), DType::kI64);
      axes.push_back(axis);
      indices.push_back((call.*check)(from_either_end(given, x.dim(axis)), x.dim(axis)));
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
  const AdvancedIndex at(call, x, &Call::checked_indices);
  return transpose(gather(transpose(x, at.input_order), at.places),
                   inverse_permutation(at.result_order));
}

// A mask comes only alone, and with one value; any other has been replaced by its positions.
Op index_put(Call& call) {
  const Op x = call.tensor("self");
  const hlo::Combine combine = accumulation(call);
  Op values = call.tensor("values", x.dtype());
  for (int64_t axis = 0; const std::optional<Operand>& index : call.list("indices")) {
    if (index && size_of(index->type.dtype) == 1) {
      const Op mask = convert(call.tensor(*index), DType::kBool);
      return select(broadcast_in_dim(mask, x.dims(), range(axis, axis + mask.rank())),
                    combine(x, reshape(values, {})), x);
    }
    ++axis;
  }
  const AdvancedIndex at(call, x, &Call::checked_targets);
  const Dims dims = pick(at.gathered, inverse_permutation(at.result_order));
  const int64_t surplus = std::max<int64_t>(values.rank() - std::ssize(dims), 0);
  values = broadcast_to(reshape(values, pick(values.dims(), range(surplus, values.rank()))), dims);
  const Op rows = transpose(x, at.input_order);
  values = transpose(values, at.result_order);
  const Op written =
      call.flag("accumulate") && at.places.dim(-1) == 1
          ? with_rows_added(rows, flatten(at.places),
                            reshape(values, replaced(rows.dims(), 0, {at.places.numel()})))
          : scatter(rows, at.places, values, combine);
  return transpose(written, inverse_permutation(at.input_order));
}

}  // namespace

void add_indexing(Table& table) {
  const Traits complex{.complex = true};
  table.add("index_select", index_select, {.complex = true, .moves_data = true});
  table.add("index_add", index_write<true>, complex);
  table.add("index_copy index_reduce index_fill.int_Scalar index_fill.int_Tensor",
            index_write<false>, complex);
  table.add("gather", gather_along, {.complex = true, .moves_data = true});
  table.add("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two",
            scatter_along<false>, complex);
  table.add("scatter_add", scatter_along<true>, complex);
  table.add(
      "take",
      [](Call& call) {
        return taken_along(flatten(call.tensor("self")), 0,
                           flat_places(call, &Call::checked_indices));
      },
      complex);
  table.add("put_", put, complex);
  table.add("masked_scatter_", masked_scatter, complex);
  table.add("index.Tensor", index, complex);
  table.add("index_put _index_put_impl", index_put, complex);
}

}  // namespace torch_pjrt::ops
