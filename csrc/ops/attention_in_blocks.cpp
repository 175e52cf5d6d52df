// Attention for a block of queries at a time, so that all the scores are never held at once.
#include <algorithm>
#include <bit>
#include <cmath>

#include "hlo/algorithms.h"
#include "ops/attention_forms.h"
#include "ops/common.h"
#include "ops/factor.h"

namespace torch_pjrt::ops {
namespace {

// Some consecutive queries. `start` is absent if they are all of them.
struct QueryBlock {
  Ops starts_in(Op x, int64_t axis) const {
    Ops starts(x.rank(), x.builder().integer(0));
    starts[axis] = start;
    return starts;
  }
  Op rows_of(Op x, int64_t axis = kPosition) const {
    if (!start || x.dim(axis) == 1) return x;
    return dynamic_slice(x, starts_in(x, axis), replaced(x.dims(), axis, {size}));
  }
  Op written_into(Op whole, Op rows) const {
    return start ? dynamic_update_slice(whole, rows, starts_in(whole, kPosition)) : rows;
  }
  Op added_to(Op total, Op share) const { return start ? total + share : share; }
  // Zeroes the rows that the previous block has had too, as the last one may overlap it.
  Op without_repeats(Op x) const {
    return first_new
               ? select(start + positions(x.builder(), x.dims(), kPosition) >= first_new, x, 0)
               : x;
  }

  Op start;
  // Absent if no blocks overlap.
  Op first_new;
  int64_t size;
};

// A CPU wants its scores in the cache, and an accelerator enough of them to keep busy.
int64_t queries_per_block(const Attention& attention) {
  const hlo::Target& target = attention.query.builder().target;
  const Op key = attention.key;
  const int64_t per_row = std::max<int64_t>(key.dim(0) * key.dim(1) * key.dim(kPosition), 1);
  if (target.is_xla_cpu) return std::max<int64_t>((1 << 20) / per_row, 16);
  if (!target.is_accelerator) return attention.query.dim(kPosition);
  return static_cast<int64_t>(std::bit_floor(std::max<uint64_t>((1 << 25) / per_row, 64)));
}

// Builds up arrays of these types block by block.
Ops over_blocks(const Attention& attention, const std::vector<Type>& results,
                const std::function<Ops(const QueryBlock&, const Ops&)>& step) {
  hlo::Builder& builder = attention.query.builder();
  const int64_t length = attention.query.dim(kPosition);
  const int64_t size = queries_per_block(attention);
  if (size >= length) return step({.size = length}, Ops(results.size()));
  Ops zeros;
  for (const Type& type : results) zeros.push_back(full(builder, type, 0));
  return hlo::for_loop(
      builder.integer((length + size - 1) / size), zeros, [&](Op index, const Ops& now) {
        const Op first = index * builder.integer(size);
        const bool overlaps = length % size != 0;
        return step({overlaps ? minimum(first, builder.integer(length - size)) : first,
                     overlaps ? first : Op(), size},
                    now);
      });
}

Op scores_of(const Attention& attention, const QueryBlock& block) {
  hlo::Builder& builder = attention.query.builder();
  const Op mask = attention.mask;
  Op scores = matmul_along(block.rows_of(attention.query), kFeature, attention.key, kFeature) *
              attention.scale;
  if (mask) scores = scores + convert(block.rows_of(mask, mask.rank() - 2), scores.dtype());
  if (!attention.is_causal) return scores;
  Op row = positions(builder, scores.dims(), 2, DType::kI32);
  if (block.start) row = row + convert(block.start, DType::kI32);
  return select(positions(builder, scores.dims(), 3, DType::kI32) <= row, scores, -HUGE_VAL);
}

// It drops the weights that torch.dropout would, given all of them and the same key.
Op after_dropout(const Attention& attention, const QueryBlock& block, Op x) {
  if (!attention.random_key) return x;
  hlo::Builder& builder = x.builder();
  const Dims all = replaced(x.dims(), kPosition, {attention.query.dim(kPosition)});
  Op places = builder.integer(0, DType::kU64);
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    places = places * builder.integer(all[axis], DType::kU64) +
             positions(builder, x.dims(), axis, DType::kU64);
    if (axis == kPosition && block.start) places = places + convert(block.start, DType::kU64);
  }
  const double kept = 1 - attention.dropout;
  return select(uniform_at(attention.random_key, places) < kept, x * (1 / kept), 0);
}

}  // namespace

Ops attend_in_blocks(const Attention& attention) {
  const Op value = attention.value;
  const auto step = [&](const QueryBlock& block, const Ops& now) {
    const Op scores = scores_of(attention, block);
    const Op largest = keep_axes(max_of(scores, {3}), {3});
    const Op shift = select(eq(largest, -HUGE_VAL), 0, largest);
    const Op weights = exp(scores - shift);
    const Op sum = keep_axes(sum_of(weights, {3}), {3});
    const Op total = select(eq(sum, 0), 1, sum);
    const Op kept = convert(after_dropout(attention, block, weights), value.dtype());
    const Op mixed = convert(matmul_along(kept, 3, value, kPosition) / total, value.dtype());
    return Ops{block.written_into(now[0], mixed), block.written_into(now[1], shift + log(total))};
  };
  const Dims rows = pick(attention.query.dims(), range(0, kFeature));
  return over_blocks(attention,
                     {{value.dtype(), joined(rows, {value.dim(kFeature)})},
                      {math_type_of(value.dtype()), joined(rows, {1})}},
                     step);
}

Ops gradients_in_blocks(const Attention& attention, const Attended& attended) {
  const DType dtype = attention.query.dtype();
  const DType wide = math_type_of(dtype);
  const Op logarithms = keep_axes(attended.logsumexp, {3});
  const Op expected = keep_axes(
      sum_of(convert(attended.grad, wide) * convert(attended.out, wide), {kFeature}), {kFeature});
  // It halves an array as large as the scores, and loses as much as rounding `out` has already.
  const bool may_round = dtype == DType::kBF16 && attention.query.builder().target.is_accelerator;
  const auto step = [&](const QueryBlock& block, const Ops& now) {
    const Op grad = block.rows_of(attended.grad);
    const Op weights = exp(scores_of(attention, block) - block.rows_of(logarithms));
    const Op grad_kept = multiply({grad, kFeature}, {attention.value, kFeature}, may_round);
    const Op grad_weights = after_dropout(attention, block, convert(grad_kept, wide));
    const Op grad_scores =
        convert(weights * (grad_weights - block.rows_of(expected)) * attention.scale, dtype);
    const Op kept = convert(after_dropout(attention, block, weights), dtype);
    const Op query = block.rows_of(attention.query);
    const Op grad_query = convert(matmul_along(grad_scores, 3, attention.key, kPosition), dtype);
    return Ops{
        block.written_into(now[0], grad_query),
        block.added_to(now[1],
                       matmul_along(block.without_repeats(grad_scores), 2, query, kPosition)),
        block.added_to(now[2], matmul_along(block.without_repeats(kept), 2, grad, kPosition))};
  };
  return over_blocks(
      attention,
      {attention.query.type(), {wide, attention.key.dims()}, {wide, attention.value.dims()}}, step);
}

}  // namespace torch_pjrt::ops
