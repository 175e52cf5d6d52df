// Scaled dot-product attention on arrays of [batch, head, position, feature].
#include <algorithm>
#include <bit>
#include <cmath>

#include "cpu/kernels.h"
#include "hlo/algorithms.h"
#include "ops/common.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

constexpr int64_t kPosition = 2;
constexpr int64_t kFeature = 3;

// The shape of `x` with its query heads split into groups that share one of `heads` keys.
Dims grouped(Op x, int64_t heads, int64_t query_heads) {
  return {x.dim(0), heads, query_heads / heads, x.dim(kPosition), x.dim(kFeature)};
}

double scale_of(const Call& call) {
  const auto features = static_cast<double>(call.type_of("query").dims[kFeature]);
  return call.has("scale") ? call.number("scale") : 1 / std::sqrt(features);
}

// The mask, if there is one, without the axes along which it is only expanded.
Op mask_of(Call& call, DType dtype) {
  if (!call.has("attn_mask")) return {};
  Op mask = call.tensor("attn_mask", dtype);
  for (int64_t axis : call.operand("attn_mask").repeated_axes) mask = slice_axis(mask, axis, 0, 1);
  return mask;
}

bool is_tuned(Call& call) {
  return is_for_kernels(call.widened("query")) && is_for_kernels(call.widened("value"));
}

// The wide kernels take sixteen queries at a time.
bool has_few_queries(const Call& call) {
  return call.type_of("query").dims[kPosition] < cpu::kSmallestWideSide;
}

Ops call_attention_kernel(Call& call, const cpu::Kernel& kernel, Ops operands,
                          std::vector<Type> types) {
  if (const Op mask = mask_of(call, DType::kF32)) {
    const int64_t keys = call.type_of("key").dims[kPosition];
    operands.push_back(broadcast_to(mask, hlo::broadcast_dims(mask.dims(), {1, 1, 1, keys})));
  }
  const Dims config = {std::bit_cast<int64_t>(scale_of(call)), call.flag("is_causal"),
                       call.has("attn_mask")};
  return kernel.lower(operands, config, std::move(types));
}

// The kernel has positions before heads, as the CPU's results and most models' operands do.
Results by_kernel(Call& call, const cpu::Kernel& kernel, std::initializer_list<Name> arguments) {
  const auto swap_heads = [](Op x) { return transpose(x, joined({0, 2, 1}, range(3, x.rank()))); };
  Ops operands;
  for (Name name : arguments) operands.push_back(swap_heads(call.widened(name)));
  std::vector<Type> types;
  for (size_t i = 0; i < call.results.size(); ++i) {
    Dims dims = call.result(i).dims;
    std::swap(dims[1], dims[kPosition]);
    types.push_back({DType::kF32, dims});
  }
  Ops results = call_attention_kernel(call, kernel, operands, types);
  for (Op& result : results) result = swap_heads(result);
  return results;
}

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
    return start ? select(start + positions(x.builder(), x.dims(), kPosition) >= first_new, x, 0)
                 : x;
  }

  Op start;
  Op first_new;
  int64_t size;
};

struct Attention {
  explicit Attention(Call& call)
      : query(call.widened("query")),
        key(for_each_query_head(call.widened("key"))),
        value(for_each_query_head(call.widened("value"))),
        mask(mask_of(call, query.dtype())),
        scale(scale_of(call)),
        is_causal(call.flag("is_causal")) {}

  Op for_each_query_head(Op x) const {
    if (x.dim(1) == query.dim(1)) return x;
    return reshape(broadcast_in_dim(x, grouped(x, x.dim(1), query.dim(1)), {0, 1, 3, 4}),
                   {x.dim(0), query.dim(1), x.dim(kPosition), x.dim(kFeature)});
  }

  Op scores_of(const QueryBlock& block) const {
    Op scores = matmul_along(block.rows_of(query), kFeature, key, kFeature) * scale;
    if (mask) scores = scores + block.rows_of(mask, mask.rank() - 2);
    if (!is_causal) return scores;
    Op row = positions(query.builder(), scores.dims(), 2, DType::kI32);
    if (block.start) row = row + convert(block.start, DType::kI32);
    return select(positions(query.builder(), scores.dims(), 3, DType::kI32) <= row, scores,
                  -HUGE_VAL);
  }

  // Builds up arrays of these shapes block by block, so that the CPU never holds all the scores.
  Ops over_blocks(const std::vector<Dims>& results,
                  const std::function<Ops(const QueryBlock&, const Ops&)>& step) const {
    constexpr int64_t kMostScores = int64_t{1} << 20;
    hlo::Builder& builder = query.builder();
    const int64_t length = query.dim(kPosition);
    const int64_t per_row = std::max<int64_t>(key.dim(0) * key.dim(1) * key.dim(kPosition), 1);
    const int64_t size = std::max<int64_t>(kMostScores / per_row, 16);
    if (!builder.target.is_xla_cpu || size >= length)
      return step({.size = length}, Ops(results.size()));
    Ops zeros;
    for (const Dims& dims : results) zeros.push_back(full(builder, {query.dtype(), dims}, 0));
    return hlo::for_loop(
        builder.integer((length + size - 1) / size), zeros, [&](Op index, const Ops& now) {
          const Op first = index * builder.integer(size);
          return step({minimum(first, builder.integer(length - size)), first, size}, now);
        });
  }

  Op query;
  Op key;
  Op value;
  Op mask;
  double scale;
  bool is_causal;
};

// A row whose keys are all masked gives zeros, not NaN.
Results attend(Call& call) {
  if (is_tuned(call) && has_few_queries(call)) {
    return call_attention_kernel(
        call, cpu::kThinAttention, {call.tensor("query"), call.tensor("key"), call.tensor("value")},
        {{DType::kF32, call.result(0).dims}, {DType::kF32, call.result(1).dims}});
  }
  if (is_tuned(call)) return by_kernel(call, cpu::kAttention, {"query", "key", "value"});
  const Attention attention(call);
  const auto step = [&](const QueryBlock& block, const Ops& now) {
    const Op scores = attention.scores_of(block);
    const Op largest = keep_axes(max_of(scores, {3}), {3});
    const Op shift = select(eq(largest, -HUGE_VAL), 0, largest);
    const Op weights = exp(scores - shift);
    const Op sum = keep_axes(sum_of(weights, {3}), {3});
    const Op total = select(eq(sum, 0), 1, sum);
    const Op mixed = matmul_along(weights, 3, attention.value, kPosition) / total;
    return Ops{block.written_into(now[0], mixed), block.written_into(now[1], shift + log(total))};
  };
  return attention.over_blocks({call.result(0).dims, joined(call.result(1).dims, {1})}, step);
}

Results attend_backward(Call& call) {
  if (is_tuned(call) && !has_few_queries(call)) {
    return by_kernel(call, cpu::kAttentionBackward,
                     {"query", "key", "value", "out", "logsumexp", "grad_out"});
  }
  const Attention attention(call);
  const Op grads = call.widened("grad_out");
  const Op logarithms = keep_axes(call.widened("logsumexp"), {3});
  const Op expected = keep_axes(sum_of(grads * call.widened("out"), {kFeature}), {kFeature});
  const auto step = [&](const QueryBlock& block, const Ops& now) {
    const Op grad = block.rows_of(grads);
    const Op weights = exp(attention.scores_of(block) - block.rows_of(logarithms));
    const Op grad_scores =
        weights *
        (matmul_along(grad, kFeature, attention.value, kFeature) - block.rows_of(expected)) *
        attention.scale;
    const Op query = block.rows_of(attention.query);
    return Ops{
        block.written_into(now[0], matmul_along(grad_scores, 3, attention.key, kPosition)),
        block.added_to(now[1],
                       matmul_along(block.without_repeats(grad_scores), 2, query, kPosition)),
        block.added_to(now[2], matmul_along(block.without_repeats(weights), 2, grad, kPosition))};
  };
  const Ops gradients = attention.over_blocks(
      {attention.query.dims(), attention.key.dims(), attention.value.dims()}, step);
  const auto sum_groups = [&](Op x, Name like) {
    const int64_t heads = call.type_of(like).dims[1];
    return heads == x.dim(1) ? x : sum_of(reshape(x, grouped(x, heads, x.dim(1))), {2});
  };
  return {gradients[0], sum_groups(gradients[1], "key"), sum_groups(gradients[2], "value")};
}

}  // namespace

void add_attention(Table& table) {
  table.add("_scaled_dot_product_flash_attention_for_cpu", attend, {.contracts = true});
  table.add("_scaled_dot_product_flash_attention_for_cpu_backward", attend_backward,
            {.contracts = true});
}

}  // namespace torch_pjrt::ops
