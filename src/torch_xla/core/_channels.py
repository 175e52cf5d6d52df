"""`xm.send` and `xm.recv`, which name a channel and no peer.

A channel is a tag in the group of all ranks, and belongs to the two ranks that first use it. Until
its receiver has made itself known, a message goes to every other rank, since waiting for the
receiver would deadlock a ring.
"""

import torch

from torch_pjrt import ranks
from torch_pjrt.distributed import process_groups

__all__ = ["recv", "send"]

_receivers = ranks.per_rank(dict[int, int])
_senders = ranks.per_rank(dict[int, int])


def _key(channel_id: int) -> str:
    return f"{process_groups.attempt()} receiver of channel {channel_id}"


def send(value: torch.Tensor, channel_id: int) -> torch.Tensor:
    group, store = process_groups.group_of(range(ranks.world_size())), process_groups.job_store()
    if channel_id not in _receivers() and store.check([_key(channel_id)]):
        _receivers()[channel_id] = int(store.get(_key(channel_id)))
    others = [rank for rank in range(group.size()) if rank != group.rank()]
    for rank in [_receivers()[channel_id]] if channel_id in _receivers() else others:
        group.send([value.detach()], rank, channel_id).wait()
    return value


def recv(output: torch.Tensor, channel_id: int) -> torch.Tensor:
    group = process_groups.group_of(range(ranks.world_size()))
    if channel_id in _senders():
        group.recv([output.detach()], _senders()[channel_id], channel_id).wait()
    else:
        process_groups.job_store().set(_key(channel_id), str(group.rank()))
        work = group.recv_anysource([output.detach()], channel_id)
        work.wait()
        _senders()[channel_id] = work._source_rank()
    return output
