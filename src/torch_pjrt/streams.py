"""The streams and events of `torch.xla`. All work runs in the order it was recorded, so there is
never anything for one stream to wait for on another."""

import contextlib
import time
from typing import Self

import torch

from torch_pjrt import steps


class Event:
    """With `enable_timing`, recording one ends the program and waits for it."""

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self._is_timed = enable_timing
        self._seconds: float | None = None

    def record(self, stream: "Stream | None" = None) -> None:
        if self._is_timed:
            self.synchronize()
            self._seconds = time.perf_counter()

    def wait(self, stream: "Stream | None" = None) -> None:
        pass

    def synchronize(self) -> None:
        steps.sync(wait=True)

    def query(self) -> bool:
        self.synchronize()
        return True

    def elapsed_time(self, end_event: Self) -> float:
        """In milliseconds."""
        if self._seconds is None or end_event._seconds is None:
            raise ValueError("elapsed_time: expected two recorded events with enable_timing=True")
        return 1000 * (end_event._seconds - self._seconds)


class Stream(contextlib.nullcontext[None]):
    # As in a torch.Stream. Every stream is the default one.
    stream_id = 0
    device_index = 0
    device_type = torch._C._autograd.DeviceType.XLA.value

    def __init__(self, device: object = None, priority: int = 0) -> None:
        super().__init__()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def synchronize(self) -> None:
        Event().synchronize()

    def query(self) -> bool:
        return Event().query()


_DEFAULT = Stream()


def current_stream(device: object = None) -> Stream:
    return _DEFAULT


def set_stream(stream: Stream | torch.Stream) -> None:
    """Every stream is the current one already."""


def stream(stream: Stream | None) -> contextlib.AbstractContextManager[None]:
    return stream or _DEFAULT
