"""Scripts reach these as attributes, after a bare `import torch_xla`."""

from torch_xla.distributed import parallel_loader, xla_backend, xla_multiprocessing

__all__ = ["parallel_loader", "xla_backend", "xla_multiprocessing"]
