"""The key-value stores at which a job's ranks meet."""

import contextlib
import itertools
import os
import time
import uuid
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import timedelta
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from torch_pjrt import ranks, settings

#: Set by `launch` to a file that its ranks share.
FILE_VARIABLE = "TORCH_PJRT_STORE"

_inits = ranks.per_rank(itertools.count)
_first_group = ContextVar[tuple[dist.Store, int, int] | None]("first_group", default=None)
_store_of_threads = ranks.per_launch(dist.HashStore)


def _connect(rank: int, world_size: int, timeout: timedelta) -> dist.Store:
    store: dist.Store
    if ranks.are_threads():
        store = _store_of_threads()
    elif (path := settings.text(FILE_VARIABLE)) is not None:
        store = dist.FileStore(path)
    elif world_size == 1:
        return dist.HashStore()
    else:
        os.environ.setdefault("MASTER_ADDR", "localhost")
        os.environ.setdefault("MASTER_PORT", "12355")
        return next(dist.rendezvous("env://", rank, world_size, timeout=timeout))[0]  # type: ignore[no-any-return]
    store.set_timeout(timeout)
    return store


def _has_several_agents() -> bool:
    """Under torchrun each node has one, and each counts restarts by itself."""
    return (settings.text("GROUP_WORLD_SIZE") or "1") != "1" and not ranks.are_threads()


def attempt() -> str:
    """A prefix for keys that tells restarts apart, where all ranks count them alike."""
    count = None if _has_several_agents() else settings.text("TORCHELASTIC_RESTART_COUNT")
    return f"attempt {count or 0}"


def _agree_on_token(store: dist.Store, rank: int, world_size: int) -> str:
    """Rank 0 answers every ticket, those of dead ranks too, until all the living have its token."""
    if rank != 0:
        token = store.get(f"answer {store.add('tickets', 1)}").decode()
        store.add(token, 1)
        return token
    token, answered = uuid.uuid4().hex, 0
    deadline = time.monotonic() + store.timeout.total_seconds()  # type: ignore[attr-defined]
    while (joined := store.add(token, 0) + 1) < world_size:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"timed out with {joined} of {world_size} ranks at the store")
        issued = store.add("tickets", 0)
        for ticket in range(answered + 1, issued + 1):
            store.set(f"answer {ticket}", token)
        answered = issued
        time.sleep(0.005)
    return token


def _unused_part(store: dist.Store, purpose: str, rank: int, world_size: int) -> dist.Store:
    """The store outlives a restart, and Gloo would trust its old keys. All ranks must call this."""
    part = dist.PrefixStore(f"{attempt()} {purpose}", store)
    if not _has_several_agents():
        return part
    return dist.PrefixStore(_agree_on_token(part, rank, world_size), store)


def rendezvous(
    url: str, timeout: timedelta = default_pg_timeout, **_: object
) -> Iterator[tuple[dist.Store, int, int]]:
    given = dict(parse_qsl(urlparse(url).query))
    rank = int(given.get("rank", ranks.rank()))
    world_size = int(given.get("world_size", -1))
    world_size = world_size if world_size > 0 else ranks.world_size()
    store = _connect(rank, world_size, timeout)
    yield _unused_part(store, f"init {next(_inits())}", rank, world_size), rank, world_size


@ranks.per_rank
def job_store() -> dist.Store:
    """A store that all ranks share, with or without a process group."""
    if dist.is_initialized():
        default = dist.distributed_c10d._get_default_store()
        if settings.text(FILE_VARIABLE) is None and not ranks.are_threads():
            return default
        return _connect(ranks.rank(), ranks.world_size(), default.timeout)  # type: ignore[attr-defined]
    return _connect(ranks.rank(), ranks.world_size(), default_pg_timeout)


@contextlib.contextmanager
def meeting_at(store: dist.Store, rank: int, world_size: int) -> Iterator[None]:
    """For the store of a first group, of which torch.distributed knows nothing until it is made."""
    before = _first_group.set((store, rank, world_size))
    try:
        yield
    finally:
        _first_group.reset(before)


def for_plugin() -> dist.Store:
    if (first := _first_group.get()) is not None:
        return _unused_part(first[0], "plugin", *first[1:])
    return _unused_part(job_store(), "plugin", ranks.rank(), ranks.world_size())
