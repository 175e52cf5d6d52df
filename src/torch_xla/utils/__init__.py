"""Scripts reach these as attributes, after a bare `import torch_xla`."""

from torch_xla.utils import utils

__all__ = ["utils"]
