"""PyTorch's "xla" device, on any PJRT plugin. Importing torch imports this."""

from torch_pjrt import _abi

_abi.check()

from torch_pjrt import _setup, metrics  # noqa: E402
from torch_pjrt.buckets import pad_to_bucket  # noqa: E402
from torch_pjrt.debug.analysis import analyze  # noqa: E402
from torch_pjrt.debug.explanation import explain  # noqa: E402
from torch_pjrt.distributed.launcher import launch  # noqa: E402
from torch_pjrt.steps import sync, wait  # noqa: E402

_setup.register_with_torch()

__all__ = ["analyze", "explain", "launch", "metrics", "pad_to_bucket", "sync", "wait"]
