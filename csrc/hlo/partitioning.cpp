#include "hlo/partitioning.h"

#include <utility>

#include "base/text.h"

namespace torch_pjrt::hlo {
namespace {

Op annotation(std::string_view name, Op x, const Dims& dims, const Sharding& sharding) {
  return x.builder().emit(
      "stablehlo.custom_call", {x}, {x.dtype(), dims},
      str_cat("call_target_name = ", string_literal(name), ", ", sharding_attribute(sharding)));
}

}  // namespace

Op constrained(Op x, const Sharding& sharding) {
  if (x.builder().target.partitions == 0) return x;
  const Op result = annotation("Sharding", x, x.dims(), sharding);
  result.noted_sharding() = sharding;
  return result;
}

Op kept_whole(Op x, const Dims& free_axes) {
  Builder& builder = x.builder();
  if (builder.target.partitions == 0 || builder.is_in_manual_region ||
      std::ssize(free_axes) == x.rank())
    return x;
  std::string attributes = "call_target_name = \"Sharding\", " + sharding_attribute({});
  if (!free_axes.empty())
    attributes += str_cat(", backend_config = \"unspecified_dims=[", join(free_axes), "]\"");
  return builder.emit("stablehlo.custom_call", {x}, x.type(), attributes);
}

Op to_shard(Op whole, const Sharding& sharding) {
  return annotation("SPMDFullToShardShape", annotation("Sharding", whole, whole.dims(), sharding),
                    sharding.shard_dims(whole.dims()), Sharding::manual());
}

Op from_shard(Op shard, const Sharding& sharding) {
  Dims dims = shard.dims();
  for (int64_t axis = 0; axis < shard.rank(); ++axis) dims[axis] *= sharding.tiles(axis);
  const Op whole =
      annotation("SPMDShardToFullShape",
                 annotation("Sharding", shard, shard.dims(), Sharding::manual()), dims, sharding);
  whole.noted_sharding() = sharding;
  return whole;
}

Op before_rearranging(Op x) {
  const Origin& origin = x.origin();
  const bool is_rearranged = origin.kind == Origin::kReshape || origin.kind == Origin::kTranspose;
  return is_rearranged ? before_rearranging(origin.source) : x;
}

std::optional<Sharding> expected_sharding(Op x) {
  const Origin& origin = x.origin();
  if (origin.kind != Origin::kReshape && origin.kind != Origin::kTranspose)
    return x.noted_sharding();
  const std::optional<Sharding> earlier = expected_sharding(origin.source);
  if (!earlier) return std::nullopt;
  if (origin.kind == Origin::kTranspose) return earlier->transposed(origin.permutation);
  return earlier->reshaped(origin.source.dims(), x.dims());
}

Ops on_shards(const Ops& operands, const std::vector<Sharding>& of_operands,
              const std::vector<Sharding>& of_results,
              const std::function<Ops(const Ops&)>& function) {
  Builder& builder = operands.at(0).builder();
  Ops shards;
  for (Op operand : operands) shards.push_back(to_shard(operand, of_operands.at(shards.size())));
  Target of_one_device = builder.target;
  of_one_device.kernel_sharers = std::exchange(of_one_device.partitions, 0);
  of_one_device.cpu_kernels = std::exchange(of_one_device.has_shard_kernels, false);
  const Target whole = std::exchange(builder.target, of_one_device);
  builder.is_in_manual_region = true;
  Ops results = function(shards);
  builder.is_in_manual_region = false;
  builder.target = whole;
  for (size_t i = 0; i < results.size(); ++i) results[i] = from_shard(results[i], of_results.at(i));
  return results;
}

Ops by_kernel_on_like_shards(const Ops& operands, size_t results, const Dims& whole_axes,
                             const std::function<Ops(const Ops&)>& kernel) {
  const Op first = operands.at(0);
  const Builder& builder = first.builder();
  if (first.dtype() != DType::kF32 || first.numel() == 0) return {};
  if (builder.target.cpu_kernels) return kernel(operands);
  if (!builder.target.has_shard_kernels || builder.is_in_manual_region) return {};
  std::optional<Sharding> sharding;
  for (Op each : operands) {
    if (!sharding && each.dims() == first.dims()) sharding = expected_sharding(each);
  }
  if (!sharding || !sharding->is_tiled() || !sharding->divides(first.dims())) return {};
  for (int64_t axis : whole_axes) {
    if (sharding->tiles(axis) != 1) return {};
  }
  std::vector<Sharding> of_operands;
  for (Op each : operands)
    of_operands.push_back(each.dims() == first.dims() ? *sharding : Sharding());
  return on_shards(operands, of_operands, std::vector(results, *sharding), kernel);
}

}  // namespace torch_pjrt::hlo
