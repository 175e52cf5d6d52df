"""Scripts reach these as attributes, after a bare `import torch_xla`."""

from torch_xla.debug import metrics, profiler

__all__ = ["metrics", "profiler"]
