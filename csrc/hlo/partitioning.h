// What a function says to XLA's partitioner, in GSPMD's spelling.
#pragma once

#include "hlo/builder.h"

namespace torch_pjrt::hlo {

// `x` itself, unless the target is partitioned.
Op constrained(Op x, const Sharding& sharding);
// Whole along every axis but `free_axes`, which are left to the partitioner.
Op kept_whole(Op x, const Dims& free_axes);
// Into a manual region, where each device works on its own shard, and out again.
Op to_shard(Op whole, const Sharding& sharding);
Op from_shard(Op shard, const Sharding& sharding);

// The value of which `x` is only another shape or order.
Op before_rearranging(Op x);
// From what is noted on that value. It is a guess, on which nothing but speed may depend.
std::optional<Sharding> expected_sharding(Op x);

// Runs `function` on each device's shards, with the tuned kernels. Every sharding must be even.
Ops on_shards(const Ops& operands, const std::vector<Sharding>& of_operands,
              const std::vector<Sharding>& of_results,
              const std::function<Ops(const Ops&)>& function);
// For a kernel whose `results` have the first operand's shape, and whose other operands have that
// or are scalars. It needs all of `whole_axes`, and runs on whole arrays if the target is not
// partitioned. Nothing if there are no kernels, or the shards are unknown or do not suit.
Ops by_kernel_on_like_shards(const Ops& operands, size_t results, const Dims& whole_axes,
                             const std::function<Ops(const Ops&)>& kernel);

}  // namespace torch_pjrt::hlo
