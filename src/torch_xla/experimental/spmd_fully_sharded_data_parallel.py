"""Not built: each name raises when it is used."""

from torch_xla import _unbuilt

SpmdFullyShardedDataParallel = _unbuilt.cls("SpmdFullyShardedDataParallel", _unbuilt.SPMD)
