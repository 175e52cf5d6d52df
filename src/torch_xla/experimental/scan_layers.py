"""Not built: each name raises when it is used."""

from torch_xla import _unbuilt

scan_layers = _unbuilt.function("scan_layers", _unbuilt.LOOPS)
