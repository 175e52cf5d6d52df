"""Where this rank stands in its job. A rank has one device, and is a process or else a thread.

For a process the default process group says so, else the launcher's variables; else it is alone.
The group comes first, since some launchers count nodes in `RANK` and `WORLD_SIZE`.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from torch_pjrt import _C, cgroups, settings

_State = TypeVar("_State")

_neighbours_met = 1
_process_state: dict[object, Any] = {}
# While ranks are threads: what each keeps to itself, and what they share.
_thread_states: list[dict[object, Any]] = []
_shared_state: dict[object, Any] = {}


class Place(NamedTuple):
    """A process among those of the job, and among those of its host."""

    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]
    local_index: int
    local_count: int

    @property
    def is_alone(self) -> bool:
        return self.count == self.local_count == 1


def place() -> Place:
    if are_threads():
        return Place(0, 1, 0, 1)
    return Place(rank(), world_size(), local_rank(), local_world_size())


def are_threads() -> bool:
    return len(_thread_states) > 0


def _thread_rank() -> int:
    return _C.current_device()


# Dynamo may take it for a constant, since it compiles anew for each device.
_thread_rank._dynamo_marked_constant = True  # type: ignore[attr-defined]


def rank() -> int:
    if are_threads():
        return _thread_rank()
    return dist.get_rank() if dist.is_initialized() else settings.rank() or 0


def world_size() -> int:
    if are_threads():
        return len(_thread_states)
    return dist.get_world_size() if dist.is_initialized() else settings.world_size() or 1


def local_rank() -> int:
    if are_threads():
        return _thread_rank()
    for given in (settings.process_rank(), settings.local_rank()):
        if given is not None:
            return given
    return rank() % local_world_size()


def local_world_size() -> int:
    if are_threads():
        return len(_thread_states)
    return settings.process_count() or settings.local_world_size() or _neighbours_met


def note_neighbours(count: int) -> None:
    """A group has found `count` of its ranks on this host."""
    global _neighbours_met
    if not are_threads():
        _neighbours_met = max(_neighbours_met, count)


@contextlib.contextmanager
def as_threads(count: int) -> Iterator[None]:
    """Inside, a thread is the rank whose number is that of its current device."""
    _thread_states.extend({} for _ in range(count))
    _C.set_ranks_are_threads(True)
    try:
        yield
    finally:
        _C.set_ranks_are_threads(False)
        _thread_states.clear()
        _shared_state.clear()


def per_rank(make: Callable[[], _State]) -> Callable[[], _State]:
    """Like functools.cache, but ranks that are threads each get their own result."""
    return _cached(make, lambda: _thread_states[_thread_rank()])


def per_launch(make: Callable[[], _State]) -> Callable[[], _State]:
    """Like functools.cache, but each launch of threads has a result of its own."""
    return _cached(make, lambda: _shared_state)


def _cached(
    make: Callable[[], _State], of_threads: Callable[[], dict[object, Any]]
) -> Callable[[], _State]:
    @functools.wraps(make)
    def get() -> _State:
        state = of_threads() if are_threads() else _process_state
        result: _State = state[get] if get in state else state.setdefault(get, make())
        return result

    return get


def own_file(path: str) -> str:
    """Where this rank writes what every rank was asked to write to `path`."""
    return path if rank() == 0 or path.startswith("/dev/") else f"{path}.{rank()}"


def cores_per_process() -> int:
    own = os.sched_getaffinity(0)
    host = own
    with contextlib.suppress(OSError):
        # A launcher that pins its ranks has already divided the cores that it has itself.
        host = own | os.sched_getaffinity(os.getppid())
    shared = min(len(host), cgroups.core_limit() or len(host))
    return max(1, min(len(own), shared // place().local_count))
