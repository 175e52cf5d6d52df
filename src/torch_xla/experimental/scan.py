"""Not built: each name raises when it is used."""

from torch_xla import _unbuilt

scan = _unbuilt.function("scan", _unbuilt.LOOPS)
