"""Undoes the host's side of optimizer steps that the device has cancelled for want of memory.

The device gives tensors their earlier values by itself. What is left is here: step counts, and
state and gradients that were made by cancelled ops, and so have no value.
"""

import contextlib
import dataclasses
import gc
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from torch_pjrt import _C


@dataclasses.dataclass
class _Snapshot:
    """An optimizer as it was before a step."""

    transaction: int
    states: list[tuple[torch.Tensor, dict[str, Any] | None]]
    groups: list[dict[str, Any]]


_snapshots: WeakKeyDictionary[Optimizer, list[_Snapshot]] = WeakKeyDictionary()
_is_sure_to_come = ContextVar("is_sure_to_come", default=False)


@contextlib.contextmanager
def of_every_step() -> Iterator[None]:
    """For steps that will be withdrawn, however much memory there is."""
    before = _is_sure_to_come.set(True)
    try:
        yield
    finally:
        _is_sure_to_come.reset(before)


def before_optimizer_step(optimizer: Optimizer, *_: object) -> None:
    """Makes the step a transaction: it runs whole or not at all."""
    if torch.compiler.is_compiling() or not _C.is_running():
        return
    transaction, admitted = _C.begin_transaction()
    kept = [each for each in _snapshots.pop(optimizer, []) if each.transaction > admitted]
    # A snapshot costs a few percent of a small model's step, so it is taken only if it may be used.
    if not optimizer.state or _is_sure_to_come.get() or _C.is_short_of_memory():
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.is_xla]
        states = [(p, _copy(optimizer.state.get(p))) for p in parameters]
        groups = [_copy(group) for group in optimizer.param_groups]
        kept += [_Snapshot(transaction, states, groups)] if parameters else []
    if kept:
        _snapshots[optimizer] = kept


def roll_back(cancelled: list[int]) -> None:
    for optimizer, snapshots in list(_snapshots.items()):
        if undone := [each for each in snapshots if each.transaction in cancelled]:
            _restore(optimizer, undone[0])
            del _snapshots[optimizer]
    _drop_lost_gradients()


def _copy(value: Any) -> Any:
    """Of what the host changes in place."""
    if isinstance(value, dict):
        return {key: each if key == "params" else _copy(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(value)
    is_count = isinstance(value, torch.Tensor) and value.is_cpu and value.numel() == 1
    return value.clone() if is_count else value


def _restore(optimizer: Optimizer, snapshot: _Snapshot) -> None:
    for parameter, state in snapshot.states:
        optimizer.state.pop(parameter, None)
        if state:
            optimizer.state[parameter] = state
    for group, earlier in zip(optimizer.param_groups, snapshot.groups, strict=False):
        # The learning rate is a scheduler's to set, which is not rolled back.
        group.update({key: value for key, value in earlier.items() if key != "lr"})


def _drop_lost_gradients() -> None:
    """The backward pass that made them never ran. Only the collector knows all leaf tensors."""
    for each in gc.get_objects():
        if issubclass(type(each), torch.Tensor) and each.is_xla and each.is_leaf:
            grad = getattr(each.grad, "_local_tensor", each.grad)
            if type(grad) is torch.Tensor and _C.is_lost(grad):
                each.grad = None
