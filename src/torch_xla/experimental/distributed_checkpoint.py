"""Not built: each name raises when it is used."""

from torch_xla import _unbuilt

CheckpointManager = _unbuilt.cls("CheckpointManager", _unbuilt.SPMD)
SPMDLoadPlanner = _unbuilt.cls("SPMDLoadPlanner", _unbuilt.SPMD)
SPMDSavePlanner = _unbuilt.cls("SPMDSavePlanner", _unbuilt.SPMD)
prime_optimizer = _unbuilt.function("prime_optimizer", _unbuilt.SPMD)
