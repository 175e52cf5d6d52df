"""Scripts reach these as attributes, after a bare `import torch_xla`."""

from torch_xla.core import xla_model

__all__ = ["xla_model"]
