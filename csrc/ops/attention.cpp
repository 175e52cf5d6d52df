// Scaled dot-product attention on arrays of [batch, head, position, feature].
#include <algorithm>
#include <bit>
#include <cmath>

#include "cpu/kernels.h"
#include "hlo/partitioning.h"
#include "ops/attention_forms.h"
#include "ops/common.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

// The shape of `x` with its query heads split into groups that share one of `heads` keys.
Dims grouped(Op x, int64_t heads, int64_t query_heads) {
  return {x.dim(0), heads, query_heads / heads, x.dim(kPosition), x.dim(kFeature)};
}

double scale_of(const Call& call) {
  const auto features = static_cast<double>(call.type_of("query").dims[kFeature]);
  return call.has("scale") ? call.number("scale") : 1 / std::sqrt(features);
}

// The mask, if there is one, without the axes along which it is only expanded.
Op mask_of(Call& call) {
  if (!call.has("attn_mask")) return {};
  Op mask = call.tensor("attn_mask");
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

// Absent, or as the kernels take it.
Op kernel_mask_of(Call& call) {
  const Op mask = mask_of(call);
  if (!mask) return {};
  const int64_t keys = call.type_of("key").dims[kPosition];
  return broadcast_to(convert(mask, DType::kF32),
                      hlo::broadcast_dims(mask.dims(), {1, 1, 1, keys}));
}

Ops call_attention_kernel(const Call& call, const cpu::Kernel& kernel, Ops operands, Op mask,
                          std::vector<Type> types) {
  if (mask) operands.push_back(mask);
  const Dims config = {std::bit_cast<int64_t>(scale_of(call)), call.flag("is_causal"),
                       call.has("attn_mask")};
  return kernel.lower(operands, config, std::move(types));
}

// Samples and heads are independent, so a kernel may take any division of those two axes.
struct HeadSplits {
  Sharding for_array(const Dims& dims) const {
    std::vector<Sharding::Split> splits(dims.size());
    for (int64_t axis : {0, 1}) {
      if (dims[axis] != 1) splits[axis] = of_query.split(axis);
    }
    return Sharding(splits);
  }

  Sharding of_query;
};

// Whole arrays, unless the target is partitioned. Absent if the wide kernels cannot be used.
std::optional<HeadSplits> splits_for_kernel(Call& call) {
  const hlo::Builder& builder = call.builder();
  if (has_few_queries(call)) return std::nullopt;
  if (is_tuned(call)) return HeadSplits();
  const Op query = call.tensor("query");
  if (!builder.target.has_shard_kernels || builder.is_in_manual_region ||
      math_type_of(query.dtype()) != DType::kF32 || call.type_of("value").numel() == 0)
    return std::nullopt;
  const std::optional<Sharding> sharding = expected_sharding(query);
  const bool suits = sharding && sharding->tiles(kPosition) == 1 &&
                     sharding->tiles(kFeature) == 1 && sharding->divides(query.dims()) &&
                     sharding->divides(call.type_of("key").dims);
  return suits ? std::optional(HeadSplits{*sharding}) : std::nullopt;
}

// The kernel has positions before heads, as the CPU's results and most models' operands do.
Results by_kernel(Call& call, const cpu::Kernel& kernel, const HeadSplits& splits,
                  std::initializer_list<Name> arguments) {
  const auto order_for = [](size_t rank) {
    return joined({0, 2, 1}, range(3, static_cast<int64_t>(rank)));
  };
  Ops operands;
  std::vector<Sharding> of_operands;
  for (Name name : arguments) {
    const Op x = call.widened(name);
    operands.push_back(transpose(x, order_for(x.rank())));
    of_operands.push_back(splits.for_array(x.dims()).transposed(order_for(x.rank())));
  }
  if (const Op mask = kernel_mask_of(call)) {
    operands.push_back(mask);
    of_operands.push_back(splits.for_array(mask.dims()));
  }
  std::vector<Type> types;
  std::vector<Sharding> of_results;
  for (size_t i = 0; i < call.results.size(); ++i) {
    const Dims& dims = call.result(i).dims;
    of_results.push_back(splits.for_array(dims).transposed(order_for(dims.size())));
    types.push_back({DType::kF32, of_results[i].shard_dims(pick(dims, order_for(dims.size())))});
  }
  const auto run = [&](const Ops& given) {
    return call_attention_kernel(call, kernel, given, {}, types);
  };
  Ops results = call.builder().target.partitions == 0
                    ? run(operands)
                    : on_shards(operands, of_operands, of_results, run);
  for (Op& result : results) result = transpose(result, order_for(result.rank()));
  return results;
}

// With dropout, `key` fixes which weights are dropped.
Attention attention_of(Call& call, Op key = {}) {
  const Op query = call.factor("query");
  const auto for_each_query_head = [&](Op x) {
    if (x.dim(1) == query.dim(1)) return x;
    return reshape(broadcast_in_dim(x, grouped(x, x.dim(1), query.dim(1)), {0, 1, 3, 4}),
                   {x.dim(0), query.dim(1), x.dim(kPosition), x.dim(kFeature)});
  };
  return {.query = query,
          .key = for_each_query_head(call.factor("key")),
          .value = for_each_query_head(call.factor("value")),
          .mask = mask_of(call),
          .scale = scale_of(call),
          .is_causal = call.flag("is_causal"),
          .dropout = key ? call.number("dropout_p") : 0,
          .random_key = key};
}

Results attend(Call& call) {
  if (is_tuned(call) && has_few_queries(call)) {
    return call_attention_kernel(
        call, cpu::kThinAttention, {call.tensor("query"), call.tensor("key"), call.tensor("value")},
        kernel_mask_of(call),
        {{DType::kF32, call.result(0).dims}, {DType::kF32, call.result(1).dims}});
  }
  if (const auto splits = splits_for_kernel(call))
    return by_kernel(call, cpu::kAttention, *splits, {"query", "key", "value"});
  const Attention attention = attention_of(call);
  return suits_cudnn(attention) ? attend_by_cudnn(attention) : attend_in_blocks(attention);
}

Results gradients_of(Call& call, const Attention& attention) {
  const Attended given{call.factor("out"), call.widened("logsumexp"), call.factor("grad_out")};
  const Ops gradients = suits_cudnn(attention) ? gradients_by_cudnn(attention, given)
                                               : gradients_in_blocks(attention, given);
  const auto sum_groups = [&](Op x, Name like) {
    const int64_t heads = call.type_of(like).dims[1];
    if (heads == x.dim(1)) return x;
    return sum_of(reshape(convert(x, math_type_of(x.dtype())), grouped(x, heads, x.dim(1))), {2});
  };
  return {gradients[0], sum_groups(gradients[1], "key"), sum_groups(gradients[2], "value")};
}

Results attend_backward(Call& call) {
  if (const auto splits = splits_for_kernel(call)) {
    return by_kernel(call, cpu::kAttentionBackward, *splits,
                     {"query", "key", "value", "out", "logsumexp", "grad_out"});
  }
  return gradients_of(call, attention_of(call));
}

Results attend_with_dropout(Call& call) {
  Ops results = attend_in_blocks(attention_of(call, call.random_key()));
  results.push_back(bitcast(call.random_key(), DType::kI64));
  return results;
}

std::vector<Type> types_with_dropout(const Signature& call) {
  const Type& query = call.type_of("query");
  const Dims rows = pick(query.dims, range(0, kFeature));
  return {{query.dtype, joined(rows, {call.type_of("value").dims[kFeature]})},
          {math_type_of(query.dtype), rows},
          {DType::kI64, {}}};
}

Results attend_with_dropout_backward(Call& call) {
  return gradients_of(call, attention_of(call, bitcast(call.tensor("seed"), DType::kU64)));
}

std::vector<Type> types_of_gradients(const Signature& call) {
  return {call.type_of("query"), call.type_of("key"), call.type_of("value")};
}

}  // namespace

void add_attention(Table& table) {
  table.add("_scaled_dot_product_flash_attention_for_cpu", attend, {.contracts = true});
  table.add("_scaled_dot_product_flash_attention_for_cpu_backward", attend_backward,
            {.contracts = true});
  table.add("torch_pjrt::dropout_attention", attend_with_dropout,
            {.contracts = true, .result_types = types_with_dropout});
  table.add("torch_pjrt::dropout_attention_backward", attend_with_dropout_backward,
            {.contracts = true, .result_types = types_of_gradients});
}

}  // namespace torch_pjrt::ops
