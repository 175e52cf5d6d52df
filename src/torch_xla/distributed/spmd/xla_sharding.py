"""SPMD is not built: but for DTensor's two entry points, each name raises when it is used."""

import enum

from torch.distributed.tensor import distribute_module, distribute_tensor

from torch_xla import _unbuilt


class ShardingType(enum.IntEnum):
    REPLICATED = 0
    MAXIMAL = 1
    TUPLE = 2
    TILED = 3
    MANUAL = 4
    PARTIAL = 5
    UNKNOWN = 6


HybridMesh = _unbuilt.cls("HybridMesh", _unbuilt.SPMD)
Mesh = _unbuilt.cls("Mesh", _unbuilt.SPMD)
ShardingSpec = _unbuilt.cls("ShardingSpec", _unbuilt.SPMD)
XLAShard = _unbuilt.cls("XLAShard", _unbuilt.SPMD)
XLAShardedTensor = _unbuilt.cls("XLAShardedTensor", _unbuilt.SPMD)
annotate_custom_sharding = _unbuilt.function("annotate_custom_sharding", _unbuilt.SPMD)
apply_backward_optimization_barrier = _unbuilt.function(
    "apply_backward_optimization_barrier", _unbuilt.SPMD
)
auto_policy = _unbuilt.function("auto_policy", _unbuilt.SPMD)
clear_sharding = _unbuilt.function("clear_sharding", _unbuilt.SPMD)
disable_manual_sharding = _unbuilt.function("disable_manual_sharding", _unbuilt.SPMD)
enable_manual_sharding = _unbuilt.function("enable_manual_sharding", _unbuilt.SPMD)
get_1d_mesh = _unbuilt.function("get_1d_mesh", _unbuilt.SPMD)
get_global_mesh = _unbuilt.function("get_global_mesh", _unbuilt.SPMD)
mark_sharding = _unbuilt.function("mark_sharding", _unbuilt.SPMD)
mark_sharding_with_gradients = _unbuilt.function("mark_sharding_with_gradients", _unbuilt.SPMD)
set_global_mesh = _unbuilt.function("set_global_mesh", _unbuilt.SPMD)
shard_as = _unbuilt.function("shard_as", _unbuilt.SPMD)
xla_distribute_module = distribute_module
xla_distribute_tensor = distribute_tensor
