"""Not built: each name raises when it is used."""

from torch_xla import _unbuilt

visualize_tensor_sharding = _unbuilt.function("visualize_tensor_sharding", _unbuilt.SPMD)
