"""Where this process stands in its job. One process is one rank, with one device.

The launcher's variables say so, else the default process group; else the process is alone.
"""

import contextlib
import os

import torch.distributed as dist

from torch_pjrt import settings

_neighbours_met = 1


def rank() -> int:
    given = settings.integer("RANK", least=0)
    return given if given is not None else dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    given = settings.integer("WORLD_SIZE", least=1)
    return given or (dist.get_world_size() if dist.is_initialized() else 1)


def local_rank() -> int:
    given = settings.integer("PJRT_LOCAL_PROCESS_RANK", "LOCAL_RANK", least=0)
    return given if given is not None else rank() % local_world_size()


def local_world_size() -> int:
    given = settings.integer("PJRT_LOCAL_PROCESS_COUNT", "LOCAL_WORLD_SIZE", least=1)
    return given or _neighbours_met


def note_neighbours(count: int) -> None:
    """A group has found `count` of its ranks on this host."""
    global _neighbours_met
    _neighbours_met = max(_neighbours_met, count)


def cores_per_rank() -> int:
    own = os.sched_getaffinity(0)
    host = own
    with contextlib.suppress(OSError):
        # A launcher that pins its ranks has already divided the cores that it has itself.
        host = own | os.sched_getaffinity(os.getppid())
    return max(1, min(len(own), len(host) // local_world_size()))
