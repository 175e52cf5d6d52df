// Scaled dot-product attention on arrays of [batch, head, position, feature].
#include <bit>
#include <cmath>

#include "ops/common.h"
#include "ops/kernel_names.h"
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

// The kernel takes sixteen queries at a time.
bool is_tuned(Call& call) {
  return is_for_kernels(call.widened("query")) && is_for_kernels(call.widened("value")) &&
         call.type_of("query").dims[kPosition] >= 4;
}

// The kernel has positions before heads, as the CPU's results and most models' operands do.
Results by_kernel(Call& call, const char* kernel, std::initializer_list<Name> arguments) {
  const auto turned = [](Op x) { return transpose(x, joined({0, 2, 1}, range(3, x.rank()))); };
  Ops operands;
  for (Name name : arguments) operands.push_back(turned(call.widened(name)));
  if (call.has("attn_mask")) {
    Op mask = call.tensor("attn_mask", DType::kF32);
    for (int64_t axis : call.operand("attn_mask").repeated_axes)
      mask = slice_axis(mask, axis, 0, 1);
    const Dims dims = hlo::broadcast_dims(mask.dims(), {1, 1, 1, operands[1].dim(1)});
    operands.push_back(broadcast_to(mask, dims));
  }
  hlo::CustomCall how{
      kernel,
      {std::bit_cast<int64_t>(scale_of(call)), call.flag("is_causal"), call.has("attn_mask")}};
  for (size_t i = 0; i < call.results.size(); ++i) {
    Dims dims = call.result(i).dims;
    std::swap(dims[1], dims[kPosition]);
    how.results.push_back({DType::kF32, dims});
  }
  Ops results = hlo::custom_call(operands, how);
  for (Op& result : results) result = turned(result);
  return results;
}

struct Attention {
  explicit Attention(Call& call)
      : query(call.widened("query")),
        key(for_each_query_head(call.widened("key"))),
        value(for_each_query_head(call.widened("value"))),
        scale(scale_of(call)),
        scores(product_along(query, kFeature, key, kFeature) * scale) {
    if (call.has("attn_mask")) scores = scores + call.tensor("attn_mask", scores.dtype());
    if (call.flag("is_causal")) {
      const Op visible = positions(call.builder(), scores.dims(), 3, DType::kI32) <=
                         positions(call.builder(), scores.dims(), 2, DType::kI32);
      scores = select(visible, scores, -HUGE_VAL);
    }
  }

  Op for_each_query_head(Op x) const {
    if (x.dim(1) == query.dim(1)) return x;
    return reshape(broadcast_in_dim(x, grouped(x, x.dim(1), query.dim(1)), {0, 1, 3, 4}),
                   {x.dim(0), query.dim(1), x.dim(kPosition), x.dim(kFeature)});
  }

  Op query;
  Op key;
  Op value;
  double scale;
  Op scores;
};

// A row whose keys are all masked gives zeros, not NaN.
Results attend(Call& call) {
  if (is_tuned(call)) return by_kernel(call, kAttentionKernel, {"query", "key", "value"});
  const Attention attention(call);
  const Op largest = keep_axes(max_of(attention.scores, {3}), {3});
  const Op shift = select(eq(largest, -HUGE_VAL), 0, largest);
  const Op weights = exp(attention.scores - shift);
  const Op sum = keep_axes(sum_of(weights, {3}), {3});
  const Op total = select(eq(sum, 0), 1, sum);
  return {product_along(weights, 3, attention.value, kPosition) / total, shift + log(total)};
}

Results attend_backward(Call& call) {
  if (is_tuned(call)) {
    return by_kernel(call, kAttentionBackwardKernel,
                     {"query", "key", "value", "out", "logsumexp", "grad_out"});
  }
  const Attention attention(call);
  const Op grad = call.widened("grad_out");
  const Op weights = exp(attention.scores - keep_axes(call.widened("logsumexp"), {3}));
  const Op expected = keep_axes(sum_of(grad * call.widened("out"), {kFeature}), {kFeature});
  const Op grad_scores = weights *
                         (product_along(grad, kFeature, attention.value, kFeature) - expected) *
                         attention.scale;
  const auto sum_groups = [&](Op x, Name like) {
    const int64_t heads = call.type_of(like).dims[1];
    return heads == x.dim(1) ? x : sum_of(reshape(x, grouped(x, heads, x.dim(1))), {2});
  };
  return {product_along(grad_scores, 3, attention.key, kPosition),
          sum_groups(product_along(grad_scores, 2, attention.query, kPosition), "key"),
          sum_groups(product_along(weights, 2, grad, kPosition), "value")};
}

}  // namespace

void add_attention(Table& table) {
  table.add("_scaled_dot_product_flash_attention_for_cpu", attend);
  table.add("_scaled_dot_product_flash_attention_for_cpu_backward", attend_backward);
}

}  // namespace torch_pjrt::ops
