"""Not built: each name raises when it is used."""

from torch_xla import _unbuilt

gradient_accumulation = _unbuilt.function("gradient_accumulation", _unbuilt.LOOPS)
