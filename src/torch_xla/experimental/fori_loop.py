"""Not built: each name raises when it is used."""

from torch_xla import _unbuilt

fori_loop = _unbuilt.function("fori_loop", _unbuilt.LOOPS)
while_loop = _unbuilt.function("while_loop", _unbuilt.LOOPS)
