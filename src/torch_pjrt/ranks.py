"""Where this process stands in its job. One process is one rank, with one device.

The launcher's variables say so, else the default process group; else the process is alone.
"""

import contextlib
import os

import torch.distributed as dist

from torch_pjrt import settings

_neighbours_met = 1


def rank() -> int:
    given = settings.rank()
    return given if given is not None else dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return settings.world_size() or (dist.get_world_size() if dist.is_initialized() else 1)


def local_rank() -> int:
    for given in (settings.process_rank(), settings.local_rank()):
        if given is not None:
            return given
    return rank() % local_world_size()


def local_world_size() -> int:
    return settings.process_count() or settings.local_world_size() or _neighbours_met


def note_neighbours(count: int) -> None:
    """A group has found `count` of its ranks on this host."""
    global _neighbours_met
    _neighbours_met = max(_neighbours_met, count)


def own_file(path: str) -> str:
    """Where this rank writes what every rank was asked to write to `path`."""
    return path if rank() == 0 or path.startswith("/dev/") else f"{path}.{rank()}"


def cores_per_rank() -> int:
    own = os.sched_getaffinity(0)
    host = own
    with contextlib.suppress(OSError):
        # A launcher that pins its ranks has already divided the cores that it has itself.
        host = own | os.sched_getaffinity(os.getppid())
    return max(1, min(len(own), len(host) // local_world_size()))
