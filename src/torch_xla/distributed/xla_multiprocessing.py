"""PyTorch/XLA's `xmp`."""

import multiprocessing
from collections.abc import Callable
from typing import TypeVar

import torch

from torch_xla._launching import spawn

__all__ = ["MpModelWrapper", "MpSerialExecutor", "spawn"]

_Result = TypeVar("_Result")


class MpSerialExecutor:
    """Lets one rank run at a time, among those that were forked with it or were handed it."""

    def __init__(self) -> None:
        # A lock of this context can be both inherited and pickled.
        self._lock = multiprocessing.get_context("spawn").Lock()

    def run(self, fn: Callable[[], _Result]) -> _Result:
        with self._lock:
            return fn()


class MpModelWrapper:
    """Holds a model that ranks move to their devices one at a time, to spare the host's memory."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self._turns = model, MpSerialExecutor()

    def to(self, device: torch.device | str) -> torch.nn.Module:
        return self._turns.run(lambda: self._model.to(device))
