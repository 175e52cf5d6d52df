"""Whether a job is the xla device's, and PyTorch's own test for an installed PyTorch/XLA.

Libraries take an importable `torch_xla` for an order to use it. This package is also installed
beside GPUs and for scripts that never mention it, so their patches ask `has_the_job` instead.
"""

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from torch_pjrt import plugin, settings
from torch_pjrt.patches.registry import Edits, Replace, patch

_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


def is_the_default() -> bool:
    """Whether a job that names no device gets xla."""
    if (wish := settings.use_torch_xla()) is not None:
        return wish.lower() in settings.TRUE
    if settings.device() is not None:
        return True
    kind = plugin.device_type()
    return kind is not None and not (kind == "CPU" and _torch_has_an_accelerator())


def has_the_job() -> bool:
    """Accelerate's choice, which the Trainer shares. Until it has chosen, the default."""
    state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    chosen = getattr(state, "_shared_state", None)
    return chosen.get("backend") == "xla" if chosen else is_the_default()


def _torch_has_an_accelerator() -> bool:
    if _has_cuda() or torch.xpu.is_available() or torch.backends.mps.is_available():
        return True
    other = torch.accelerator.current_accelerator()
    if other is None or other.type in ("xla", "cuda"):
        return False
    return torch.accelerator.is_available()


def _has_cuda() -> bool:
    """Asks NVML, since a process that has asked the CUDA runtime can no longer fork its ranks."""
    if _ASK_NVML in os.environ:
        return torch.cuda.is_available()
    os.environ[_ASK_NVML] = "1"
    try:
        return torch.cuda.is_available()
    finally:
        os.environ.pop(_ASK_NVML, None)


def only_for_its_jobs(is_installed: Callable[..., bool]) -> Callable[..., bool]:
    """Wraps a library's `is_torch_xla_available`."""

    @functools.wraps(is_installed)
    def is_in_use(*args: Any, **kwargs: Any) -> bool:
        return is_installed(*args, **kwargs) and has_the_job()

    return is_in_use


def replace_everywhere(package: ModuleType, old: Callable[..., Any], new: object) -> Edits:
    """Replaces a function in each module of the package that has defined or imported it."""
    for name, module in list(sys.modules.items()):
        is_inside = name.partition(".")[0] == package.__name__
        if is_inside and getattr(module, "__dict__", {}).get(old.__name__) is old:
            yield Replace(module, old.__name__, new)


@patch("torch.cuda.amp.common")
def disable_cuda_amp_without_a_gpu(module: ModuleType) -> Edits:
    """With `torch_xla` importable, `autocast("cuda")` and `GradScaler` go on to call CUDA."""
    yield Replace(module, "amp_definitely_not_available", lambda: not torch.cuda.is_available())
