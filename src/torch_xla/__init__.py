"""The import names of PyTorch/XLA 2.9, over torch_pjrt."""

from collections.abc import Callable, Sequence

import torch

import torch_pjrt
from torch_pjrt import device_module
from torch_xla import _XLAC, _closures, runtime

# Libraries choose their code paths by this, so it is the version of the interface.
__version__ = "2.9.0"
__all__ = ["_XLAC", "device", "device_count", "devices", "launch", "manual_seed", "runtime", "sync"]


def device(index: int | None = None) -> torch.device:
    device_module.set_device(index)
    return torch.device("xla", 0)


def devices() -> list[torch.device]:
    return [device()]


def device_count() -> int:
    return device_module.device_count()


def manual_seed(seed: int, device: device_module.Device = None) -> None:
    device_module.set_device(device)
    device_module.manual_seed(seed)


def sync(wait: bool = False, reset_scope: bool = True) -> None:
    """Launches all that has been recorded, then runs the step closures."""
    torch_pjrt.sync(wait)
    _closures.run_queued()


def launch(
    fn: Callable[..., object],
    args: Sequence[object] = (),
    start_method: str = "spawn",
    debug_single_process: bool = False,
) -> None:
    """Calls `fn(index, *args)` on each rank: CPU_NUM_DEVICES of them, or those of torchrun."""
    if debug_single_process:
        fn(runtime.local_ordinal(), *args)
    else:
        torch_pjrt.launch(_closures.run_rank, (fn, *args), start_method=start_method)
