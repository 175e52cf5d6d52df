"""An identity that PyTorch/XLA's converters call. The data does not reach the program."""

from torch_xla import _ops

_ops.copying("write_mlir_debuginfo(Tensor x, str data) -> Tensor")
