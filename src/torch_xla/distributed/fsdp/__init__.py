"""Not built: each name raises when it is used."""

from torch_xla import _unbuilt

XlaFullyShardedDataParallel = _unbuilt.cls("XlaFullyShardedDataParallel", _unbuilt.SHARDING)
checkpoint_module = _unbuilt.function("checkpoint_module", _unbuilt.SHARDING)
consolidate_sharded_model_checkpoints = _unbuilt.function(
    "consolidate_sharded_model_checkpoints", _unbuilt.SHARDING
)
consolidate_sharded_state_dicts = _unbuilt.function(
    "consolidate_sharded_state_dicts", _unbuilt.SHARDING
)
