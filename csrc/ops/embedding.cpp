// Lookups in a table of rows, singly and in bags.
#include "ops/common.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

// The values of the mode argument.
constexpr int64_t kMeanOfBag = 1;
constexpr int64_t kMax = 2;

Op checked_rows(Call& call, int64_t count) {
  return call.checked_indices(flatten(call.tensor("indices")), count);
}

Op summed_into(int64_t count, Op places, Op rows, Op origins = {}, Op weights = {}) {
  const Op zeros = full(rows.builder(), {rows.dtype(), replaced(rows.dims(), 0, {count})}, 0);
  return with_rows_added(zeros, places, rows, origins, weights);
}

// A column that tells which of `indices` are not the padding.
Op is_counted(Call& call, Op indices) {
  return with_last_axis(ne(indices, call.tensor("padding_idx")));
}

Op embedding(Call& call) {
  const Op table = call.tensor("weight");
  return taken_along(table, 0, checked_rows(call, table.dim(0)));
}

// Moves the places of the padding past the end, where they are dropped.
Op without_padding(Call& call, Op indices, Op places, int64_t end) {
  if (call.integer("padding_idx") < 0) return places;
  return select(flatten(is_counted(call, indices)), places,
                call.builder().integer(end, places.dtype()));
}

// Index `i` has row origins[i] of the gradient, or else row `i`, times any weights[i].
Op table_gradient(Call& call, Op grad, Op origins = {}, Op weights = {}) {
  const int64_t count = call.result().dims[0];
  const Op indices = checked_rows(call, count);
  if (call.flag("scale_grad_by_freq")) {
    const Op ones = full(call.builder(), {grad.dtype(), {indices.numel()}}, 1);
    weights =
        (weights ? weights : ones) / taken_along(summed_into(count, indices, ones), 0, indices);
  }
  return summed_into(count, without_padding(call, indices, indices, count), grad, origins, weights);
}

Op embedding_backward(Call& call) {
  return table_gradient(call, reshape(call.widened("grad_output"),
                                      {call.type_of("indices").numel(), call.result().dims[1]}));
}

Op renormalize(Call& call) {
  const Op table = call.widened("self");
  const Op indices = call.checked_indices(
      from_either_end(flatten(call.tensor("indices", DType::kI64)), table.dim(0)), table.dim(0));
  const Op rows = taken_along(table, 0, indices);
  const Op norms = with_last_axis(norm_of(rows, {1}, call.number("norm_type")));
  const double most = call.number("max_norm");
  return scattered_along(table, 0, indices,
                         select(norms > most, rows * (most / (norms + 1e-7)), rows), overwrite);
}

// Each index's bag. One past the last offset is in a bag beyond them all.
Op bags_of(Call& call) {
  const Op offsets = call.tensor("offsets", DType::kI64);
  const Op none = full(call.builder(), {DType::kI64, {call.type_of("indices").numel()}}, 0);
  const Op starting =
      scattered_along(none, 0, offsets, full(call.builder(), offsets.type(), 1), std::plus<>());
  return maximum(running_sum(starting, 0) - 1, 0);
}

Op sample_weights(Call& call) {
  return call.has("per_sample_weights") ? call.widened("per_sample_weights") : Op();
}

Results embedding_bag(Call& call) {
  hlo::Builder& builder = call.builder();
  const Op table = call.widened("weight");
  const Op indices = checked_rows(call, table.dim(0));
  const Op offsets = call.tensor("offsets", DType::kI64);
  const Op before = pad(offsets, builder.integer(0), {1}, {-1});
  call.raise_later((offsets > builder.integer(indices.numel())) | (offsets < before) |
                       (eq(positions(builder, offsets.dims(), 0), 0) & ne(offsets, 0)),
                   "expected offsets that rise from 0 to at most the number of indices");
  const int64_t count = call.result().dims[0];
  const Op bags = bags_of(call);
  const auto combined = [&](Op values, Op start, const hlo::Combine& combine) {
    const Op all =
        scattered_along(broadcast_to(start, {count + 1, values.dim(1)}), 0, bags, values, combine);
    return slice_axis(all, 0, 0, count);
  };
  const Op counted = is_counted(call, indices);
  const Op sizes = combined(convert(counted, DType::kI64), builder.integer(0), std::plus<>());
  Op out;
  Op chosen = sizes;
  if (call.integer("mode") == kMax) {
    const Op rows = taken_along(table, 0, indices);
    const Op least = lowest(builder, rows.dtype());
    const Op none = highest(builder, DType::kI64);
    out = combined(select(counted, rows, least), least, hlo::maximum);
    const Op is_best =
        counted & eq(rows, taken_along(out, 0, minimum(bags, builder.integer(count - 1))));
    const Op first =
        combined(select(is_best, positions(builder, rows.dims(), 0), none), none, hlo::minimum);
    chosen = select(eq(first, none), 0,
                    gather(indices, with_last_axis(select(eq(first, none), 0, first))));
    out = select(sizes > 0, out, 0);
  } else {
    out = summed_into(count, without_padding(call, indices, bags, count), table, indices,
                      sample_weights(call));
    if (call.integer("mode") == kMeanOfBag) out = out / convert(maximum(sizes, 1), out.dtype());
  }
  // The CPU's shapes for these vary with the path it takes.
  const auto sized = [&](Op value, size_t result) {
    const int64_t extra = call.result(result).numel() - value.numel();
    return pad(flatten(value), builder.integer(0), {0}, {extra});
  };
  return {out, sized(bags, 1), sized(sizes, 2), sized(chosen, 3)};
}

// With a row of zeros for the indices that are in no bag.
Op with_outer_bag(Op per_bag) {
  return pad(per_bag, per_bag.builder().real(0, per_bag.dtype()), {0, 0}, {1, 0});
}

Op embedding_bag_backward(Call& call) {
  Op grad = call.widened("grad");
  if (grad.numel() == 0 || call.type_of("indices").numel() == 0)
    return call.builder().real(0, grad.dtype());
  if (call.integer("mode") != 0) {
    const Op sizes =
        with_last_axis(slice_axis(call.tensor("bag_size", grad.dtype()), 0, 0, grad.dim(0)));
    grad = select(sizes > 0, call.integer("mode") == kMeanOfBag ? grad / sizes : grad, 0);
  }
  if (call.integer("mode") == kMax) {
    const Op rows = call.checked_indices(call.tensor("maximum_indices"), call.result().dims[0]);
    return scatter(full(call.builder(), {grad.dtype(), call.result().dims}, 0),
                   coordinates_along(rows, 0), grad, std::plus<>());
  }
  return table_gradient(call, with_outer_bag(grad), bags_of(call), sample_weights(call));
}

Op sample_weights_backward(Call& call) {
  const Op table = call.widened("weight");
  const Op indices = checked_rows(call, table.dim(0));
  const Op terms = taken_along(with_outer_bag(call.widened("grad")), 0, bags_of(call)) *
                   taken_along(table, 0, indices);
  return sum_of(select(is_counted(call, indices), terms, 0), {1});
}

}  // namespace

void add_embedding(Table& table) {
  table.add("embedding", embedding, {.complex = true, .moves_data = true});
  table.add("embedding_dense_backward", embedding_backward);
  table.add("embedding_renorm_", renormalize);
  table.add("_embedding_bag _embedding_bag_forward_only", embedding_bag, {.derives_sizes = true});
  table.add("_embedding_bag_backward", embedding_bag_backward,
            {.derives_sizes = true, .reads_all = true, .accepts = [](const Signature& call) {
               return !call.flag("sparse");
             }});
  table.add("_embedding_bag_per_sample_weights_backward", sample_weights_backward,
            {.reads_all = true});
}

}  // namespace torch_pjrt::ops
