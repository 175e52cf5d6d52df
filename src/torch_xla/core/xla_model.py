"""PyTorch/XLA's `xm`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TextIO

import torch

import torch_pjrt
import torch_xla
from torch_xla import _closures, runtime
from torch_xla.core._channels import *  # noqa: F403
from torch_xla.core._collectives import *  # noqa: F403
from torch_xla.core._collectives import Groups, _average_, collective_broadcast
from torch_xla.core._host_collectives import *  # noqa: F403


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    return torch_xla.device(n)


def mark_step(wait: bool = False, reset_scope: bool = True) -> None:
    torch_xla.sync(wait, reset_scope)


def wait_device_ops(devices: Sequence[str] = ()) -> None:
    torch_pjrt.wait()


def add_step_closure(
    closure: Callable[..., object], args: Sequence[object] = (), run_async: bool = False
) -> None:
    """Calls `closure(*args)` after the next sync, on a background thread if `run_async`."""
    _closures.add(closure, args, run_async)


def is_xla_tensor(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "xla"


def get_local_ordinal() -> int:
    return runtime.local_ordinal()


def is_master_ordinal(local: bool = True) -> bool:
    return (runtime.local_ordinal() if local else runtime.global_ordinal()) == 0


def master_print(
    *args: object, fd: TextIO | None = None, local: bool = False, flush: bool = False
) -> None:
    if is_master_ordinal(local):
        print(*args, file=fd or sys.stdout, flush=flush)


def _fetch_gradients(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    return [p.grad.data for p in parameters if p.grad is not None]


def reduce_gradients(
    optimizer: torch.optim.Optimizer, groups: Groups = None, pin_layout: bool = True
) -> None:
    """Averages the gradients over this rank's group, in place."""
    _average_(_fetch_gradients(optimizer), groups)


def optimizer_step(
    optimizer: torch.optim.Optimizer,
    barrier: bool = False,
    optimizer_args: Mapping[str, Any] | None = None,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Any:
    """Averages the gradients, steps, and syncs if `barrier`. Returns what the step returned."""
    reduce_gradients(optimizer, groups, pin_layout)
    loss = optimizer.step(**(optimizer_args or {}))
    if barrier:
        torch_xla.sync()
    return loss


def broadcast_master_param(model: torch.nn.Module) -> None:
    collective_broadcast([*model.parameters(), *model.buffers()])
    torch_xla.sync()
