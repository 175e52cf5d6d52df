"""Not built: each name raises when it is used."""

from torch_xla import _unbuilt

ZeroRedundancyOptimizer = _unbuilt.cls("ZeroRedundancyOptimizer", _unbuilt.SHARDING)
