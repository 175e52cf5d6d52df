"""Tells when a tensor has been computed, without blocking the caller."""

import threading
from collections.abc import Callable

import torch

from torch_pjrt import _C, device_module


def on_ready_callback(tensor: torch.Tensor, callback: Callable[[torch.Tensor], object]) -> None:
    """Launches the tensor's program if need be. `callback(tensor)` runs on a thread of its own."""
    if tensor.device.type != "xla":
        raise RuntimeError(f"on_ready_callback: expected an xla tensor, got one on {tensor.device}")

    def wait_and_call() -> None:
        with device_module.device(tensor.device):
            _C.wait(False)
        callback(tensor)

    if _C.state_of(tensor) == "pending":
        with device_module.device(tensor.device):
            _C.sync(False, "a callback waits for a tensor")
    threading.Thread(target=wait_and_call, name="xla callback").start()


def on_ready_event(tensor: torch.Tensor) -> threading.Event:
    ready = threading.Event()
    on_ready_callback(tensor, lambda _: ready.set())
    return ready
