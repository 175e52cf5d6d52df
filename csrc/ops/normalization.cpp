// The norms, which differ in the axes they average over.
#include <bit>
#include <cmath>

#include "cpu/kernels.h"
#include "ops/common.h"
#include "ops/moments.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

Op mean_over(Op x, const Dims& axes) { return keep_axes(mean_of(x, axes), axes); }

Moments statistics_of(Op x, const Dims& axes) {
  return moments_of(x, axes, 0, Extremes::kMayOverflow);
}

Op inverse_deviation(Call& call, Op variance) { return 1 / sqrt(variance + call.number("eps")); }

Op inverse_deviation(Call& call, const Moments& moments) {
  return select(moments.variance < HUGE_VAL, inverse_deviation(call, moments.variance),
                1 / moments.deviation);
}

// Each channel's sums of grad and of grad * (x - mean), with the summed axes kept.
Ops gradient_sums(Op grad, Op x, Op mean, const Dims& axes) {
  const Op channels = by_channel(x, axes);
  if (!is_for_kernels(x) || (channels.dim(2) < 16 && channels.dim(2) != 1))
    return {keep_axes(sum_of(grad, axes), axes), keep_axes(sum_of(grad * (x - mean), axes), axes)};
  return cpu::kGradientSums.lower({by_channel(grad, axes), channels, mean}, {},
                                  {mean.type(), mean.type()});
}

// The gradient of normalizing, given that of its result `normal`.
Op through_statistics(Op grad, Op normal, const Dims& axes) {
  return grad - mean_over(grad, axes) - normal * mean_over(grad * normal, axes);
}

Dims normalized_axes(const Call& call, Op x) {
  return range(x.rank() - std::ssize(call.integers("normalized_shape")), x.rank());
}

// The operands of layer norm's kernels, which take a matrix.
struct NormalizedRows {
  explicit NormalizedRows(Call& call)
      : row{DType::kF32, {product(call.integers("normalized_shape"))}},
        column{DType::kF32, {call.type_of("input").numel() / row.numel()}},
        whole{DType::kF32, {column.numel(), row.numel()}},
        call_(call) {}

  Op get(Name name, const Type& type, double otherwise = 0) const {
    return call_.has(name) ? reshape(call_.tensor(name, type.dtype), type.dims)
                           : full(call_.builder(), type, otherwise);
  }

  Type row;
  Type column;
  Type whole;

 private:
  Call& call_;
};

Results layer_norm(Call& call) {
  const Op x = call.widened("input");
  if (is_for_kernels(x)) {
    const NormalizedRows rows(call);
    return cpu::kLayerNorm.lower({rows.get("input", rows.whole), rows.get("weight", rows.row, 1),
                                  rows.get("bias", rows.row)},
                                 {std::bit_cast<int64_t>(call.number("eps"))},
                                 {rows.whole, rows.column, rows.column});
  }
  const Moments moments = statistics_of(x, normalized_axes(call, x));
  const Op mean = moments.mean;
  const Op scale = inverse_deviation(call, moments);
  Op out = (x - mean) * scale;
  if (call.has("weight")) out = out * call.tensor("weight", x.dtype());
  if (call.has("bias")) out = out + call.tensor("bias", x.dtype());
  return {out, mean, scale};
}

Results layer_norm_backward(Call& call) {
  const Op x = call.widened("input");
  if (is_for_kernels(x)) {
    const NormalizedRows rows(call);
    return cpu::kLayerNormBackward.lower(
        {rows.get("grad_out", rows.whole), rows.get("input", rows.whole),
         rows.get("weight", rows.row, 1), rows.get("mean", rows.column),
         rows.get("rstd", rows.column)},
        {}, {rows.whole, rows.row, rows.row});
  }
  const Dims axes = normalized_axes(call, x);
  const Dims rows = other_axes(x.rank(), axes);
  const auto per_row = [&](Name name) {
    return keep_axes(reshape(call.tensor(name, x.dtype()), pick(x.dims(), rows)), axes);
  };
  const Op grad = call.tensor("grad_out", x.dtype());
  const Op scale = per_row("rstd");
  const Op normal = (x - per_row("mean")) * scale;
  const Op weighted = call.has("weight") ? grad * call.tensor("weight", x.dtype()) : grad;
  return {through_statistics(weighted, normal, axes) * scale, sum_of(grad * normal, rows),
          sum_of(grad, rows)};
}

// Batch norm's arrays as they lie, with the channels second and all other neighbours joined, so
// that loops over them have long rows.
class ChannelLayout {
 public:
  explicit ChannelLayout(Op input)
      : order_(range(0, input.rank())), stored_(input.dims()), joined_(input.dims()) {
    if (!input.builder().target.is_xla_cpu || input.rank() < 3 || input.numel() == 0) return;
    const int64_t channels = input.dim(1);
    joined_ = {input.dim(0), channels, input.numel() / input.dim(0) / channels};
    if (!has_channels_last(input)) return;
    order_ = channels_last_order(input.rank());
    stored_ = pick(input.dims(), order_);
    joined_ = {input.numel() / channels, channels};
  }

  Op join(Op x) const { return reshape(transpose(x, order_), joined_); }
  Op restore(Op x) const { return transpose(reshape(x, stored_), inverse_permutation(order_)); }

 private:
  Dims order_;
  Dims stored_;
  Dims joined_;
};

Op per_channel(Call& call, Name name, Op x) {
  return along(call.tensor(name, x.dtype()), 1, x.rank());
}

void update_running(Call& call, Name name, Op latest) {
  if (!call.has(name)) return;
  const Op momentum = call.tensor("momentum", latest.dtype());
  call.mutate(name,
              momentum * flatten(latest) + (1 - momentum) * call.tensor(name, latest.dtype()));
}

Results batch_norm(Call& call) {
  const Op input = call.widened("input");
  const ChannelLayout layout(input);
  const Op x = layout.join(input);
  const Dims axes = other_axes(x.rank(), {1});
  Moments used;
  if (call.flag("training")) {
    used = statistics_of(x, axes);
    const auto count = static_cast<double>(product(pick(x.dims(), axes)));
    update_running(call, "running_mean", used.mean);
    update_running(call, "running_var", used.variance * (count / (count - 1)));
  } else {
    used = {per_channel(call, "running_mean", x), per_channel(call, "running_var", x)};
  }
  const Op scale =
      used.deviation ? inverse_deviation(call, used) : inverse_deviation(call, used.variance);
  Op out = (x - used.mean) * (call.has("weight") ? scale * per_channel(call, "weight", x) : scale);
  if (call.has("bias")) out = out + per_channel(call, "bias", x);
  return {layout.restore(out), used.mean, scale};
}

Results batch_norm_backward(Call& call) {
  const Op input = call.widened("input");
  const ChannelLayout layout(input);
  const Op x = layout.join(input);
  const Dims axes = other_axes(x.rank(), {1});
  const bool training = call.flag("train");
  const Op grad = layout.join(call.tensor("grad_out", x.dtype()));
  const Op scale = training ? per_channel(call, "save_invstd", x)
                            : inverse_deviation(call, per_channel(call, "running_var", x));
  const Op mean = per_channel(call, training ? "save_mean" : "running_mean", x);
  const Ops sums = gradient_sums(grad, x, mean, axes);
  const auto count = static_cast<double>(product(pick(x.dims(), axes)));
  const Op slope = sums[1] * scale * scale / count;
  const Op factor = call.has("weight") ? scale * per_channel(call, "weight", x) : scale;
  return {layout.restore((training ? grad - sums[0] / count - (x - mean) * slope : grad) * factor),
          sums[1] * scale, sums[0]};
}

// [batch, group, channel within it, place].
Op in_groups(Call& call, Op x) {
  const int64_t groups = call.integer("group");
  return reshape(x, {call.integer("N"), groups, call.integer("C") / groups, call.integer("HxW")});
}

Op per_grouped_channel(Call& call, Name name, Op x) {
  return reshape(call.tensor(name, x.dtype()), {x.dim(1), x.dim(2), 1});
}

Results group_norm(Call& call) {
  const Op x = in_groups(call, call.widened("input"));
  const Moments moments = statistics_of(x, {2, 3});
  const Op mean = moments.mean;
  const Op scale = inverse_deviation(call, moments);
  Op out = (x - mean) * scale;
  if (call.has("weight")) out = out * per_grouped_channel(call, "weight", x);
  if (call.has("bias")) out = out + per_grouped_channel(call, "bias", x);
  return {out, mean, scale};
}

Results group_norm_backward(Call& call) {
  const Op x = in_groups(call, call.widened("input"));
  const Op grad = in_groups(call, call.tensor("grad_out", x.dtype()));
  const Op scale = keep_axes(call.tensor("rstd", x.dtype()), {2, 3});
  const Op mean = keep_axes(call.tensor("mean", x.dtype()), {2, 3});
  const Ops sums = gradient_sums(grad, x, broadcast_to(mean, replaced(x.dims(), 3, {1})), {3});
  const Op along_normal = sums[1] * scale;
  const auto weighted = [&](Op y) {
    return call.has("weight") ? y * per_grouped_channel(call, "weight", x) : y;
  };
  const auto group_mean = [&](Op y) {
    return keep_axes(sum_of(weighted(y), {2, 3}), {2, 3}) /
           static_cast<double>(x.dim(2) * x.dim(3));
  };
  const Op normal = (x - mean) * scale;
  return {(weighted(grad) - group_mean(sums[0]) - normal * group_mean(along_normal)) * scale,
          sum_of(along_normal, {0, 3}), sum_of(sums[0], {0, 3})};
}

Results weight_norm(Call& call) {
  const Op v = call.widened("v");
  const Dims axes = other_axes(v.rank(), {call.axis("dim", v.rank())});
  const Op norms = keep_axes(norm_of(v, axes, 2), axes);
  return {v * (reshape(call.tensor("g", v.dtype()), norms.dims()) / norms), norms};
}

Results weight_norm_backward(Call& call) {
  const Op v = call.widened("saved_v");
  const Op grad = call.tensor("grad_w", v.dtype());
  const Dims axes = other_axes(v.rank(), {call.axis("dim", v.rank())});
  const Op along_v = keep_axes(sum_of(grad * v, axes), axes);
  const Op norms = reshape(call.tensor("saved_norms", v.dtype()), along_v.dims());
  const Op g = reshape(call.tensor("saved_g", v.dtype()), along_v.dims());
  return {g / norms * (grad - v * along_v / (norms * norms)), along_v / norms};
}

}  // namespace

void add_normalization(Table& table) {
  table.add("native_layer_norm", layer_norm);
  table.add("native_layer_norm_backward", layer_norm_backward);
  table.add("native_batch_norm _native_batch_norm_legit _native_batch_norm_legit.no_stats",
            batch_norm, {.dynamic_floats = {"momentum"}});
  table.add("native_batch_norm_backward", batch_norm_backward);
  table.add("native_group_norm", group_norm);
  table.add("native_group_norm_backward", group_norm_backward);
  table.add("_weight_norm_interface", weight_norm);
  table.add("_weight_norm_interface_backward", weight_norm_backward);
}

}  // namespace torch_pjrt::ops
