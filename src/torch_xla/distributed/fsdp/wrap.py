"""Not built: each name raises when it is used."""

from torch_xla import _unbuilt

always_wrap_policy = _unbuilt.function("always_wrap_policy", _unbuilt.SHARDING)
lambda_auto_wrap_policy = _unbuilt.function("lambda_auto_wrap_policy", _unbuilt.SHARDING)
size_based_auto_wrap_policy = _unbuilt.function("size_based_auto_wrap_policy", _unbuilt.SHARDING)
transformer_auto_wrap_policy = _unbuilt.function("transformer_auto_wrap_policy", _unbuilt.SHARDING)
