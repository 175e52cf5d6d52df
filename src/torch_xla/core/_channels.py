"""`xm.send` and `xm.recv`, which name a channel and no peer.

The two ends of a channel find each other through the store on first use, and keep it for good.
"""

import functools
from concurrent.futures import Future, ThreadPoolExecutor

import torch
import torch.distributed as dist

from torch_pjrt import distributed

__all__ = ["recv", "send"]


@functools.cache
def _connected(channel_id: int, end: int) -> dist.ProcessGroup:
    """The sender is end 0, and rank 0 of the group."""
    name = f"channel {channel_id}"
    return distributed.group_of(distributed.find_pair(name, end), name)


class _Sender:
    """Holds messages back on a thread until the receiver appears, which may be sending itself."""

    def __init__(self, channel_id: int) -> None:
        self._channel_id = channel_id
        self._thread = ThreadPoolExecutor(1, f"xla channel {channel_id}")
        self._latest: Future[object] = self._thread.submit(_connected, channel_id, 0)

    def send(self, value: torch.Tensor) -> None:
        if self._latest.done():
            self._latest.result()
            self._record(value)
        else:
            self._latest = self._thread.submit(self._record, value.clone())

    def _record(self, value: torch.Tensor) -> None:
        _connected(self._channel_id, 0).send([value], 1, 0).wait()


_sender = functools.cache(_Sender)


def send(value: torch.Tensor, channel_id: int) -> torch.Tensor:
    _sender(channel_id).send(value.detach())
    return value


def recv(output: torch.Tensor, channel_id: int) -> torch.Tensor:
    _connected(channel_id, 1).recv([output.detach()], 0, 0).wait()
    return output
