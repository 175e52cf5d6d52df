"""The key-value stores at which a job's ranks meet."""

import itertools
import os
from collections.abc import Iterator
from datetime import timedelta
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from torch_pjrt import ranks, settings

#: Set by `launch` to a file that its ranks share.
FILE_VARIABLE = "TORCH_PJRT_STORE"

_inits = ranks.per_rank(itertools.count)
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


def attempt() -> str:
    """A prefix for keys, since the store outlives a restart."""
    return f"attempt {settings.text('TORCHELASTIC_RESTART_COUNT') or 0}"


def rendezvous(
    url: str, timeout: timedelta = default_pg_timeout, **_: object
) -> Iterator[tuple[dist.Store, int, int]]:
    given = dict(parse_qsl(urlparse(url).query))
    rank = int(given.get("rank", ranks.rank()))
    world_size = int(given.get("world_size", -1))
    world_size = world_size if world_size > 0 else ranks.world_size()
    # The store outlives both a destroyed group and a restart, and Gloo would trust its old keys.
    prefix = f"{attempt()} init {next(_inits())}"
    yield dist.PrefixStore(prefix, _connect(rank, world_size, timeout)), rank, world_size


@ranks.per_rank
def job_store() -> dist.Store:
    """A store that all ranks share, with or without a process group."""
    if dist.is_initialized():
        default = dist.distributed_c10d._get_default_store()
        if settings.text(FILE_VARIABLE) is None and not ranks.are_threads():
            return default
        return _connect(ranks.rank(), ranks.world_size(), default.timeout)  # type: ignore[attr-defined]
    return _connect(ranks.rank(), ranks.world_size(), default_pg_timeout)


def for_plugin() -> dist.Store:
    return dist.PrefixStore(f"{attempt()} plugin", job_store())
