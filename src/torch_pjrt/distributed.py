"""Registers the "xla" backend and its init methods, and makes groups for code that has none."""

import functools
import itertools
import os
import warnings
from collections.abc import Iterator, Sequence
from datetime import timedelta
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed.constants import default_pg_timeout

from torch_pjrt import _C, ranks, settings

#: Set by `launch` to a file that its ranks share.
STORE_VARIABLE = "TORCH_PJRT_STORE"

_inits = itertools.count()


def register() -> None:
    # Without "cpu", barrier and the object collectives would find no backend.
    dist.Backend.register_backend(
        "xla", _create_for_c10d, extended_api=True, devices=["xla", "cpu"]
    )
    for scheme in ("xla", "pjrt"):
        dist.register_rendezvous_handler(scheme, _rendezvous)


def _create(
    store: dist.Store, name: str, rank: int, members: Sequence[int], timeout: timedelta
) -> _C.Backend:
    def make_gloo(gloo_store: dist.Store) -> c10d.Backend:
        return c10d.ProcessGroupGloo(gloo_store, rank, len(members), timeout)

    backend = _C.Backend(store, name, rank, members, timeout, make_gloo)
    ranks.note_neighbours(backend.local_size)
    if backend.sharing_failure:
        _warn_once(backend.sharing_failure)
    return backend


@functools.cache
def _warn_once(cause: str) -> None:
    warnings.warn(
        f"shared memory is unavailable ({cause}), so ranks on this host talk through Gloo, "
        "which is slower",
        stacklevel=1,
    )


def _create_for_c10d(group: c10d._DistributedBackendOptions, _options: object) -> _C.Backend:
    members = group.global_ranks_in_group or range(group.group_size)
    name = group.group_id if group.global_ranks_in_group else "default"
    return _create(group.store, name, group.group_rank, members, group.timeout)


def _connect_store(rank: int, world_size: int, timeout: timedelta) -> dist.Store:
    if (path := settings.text(STORE_VARIABLE)) is not None:
        store = dist.FileStore(path)
        store.set_timeout(timeout)
        return store
    if world_size == 1:
        return dist.HashStore()
    os.environ.setdefault("MASTER_ADDR", "localhost")
    os.environ.setdefault("MASTER_PORT", "12355")
    return next(dist.rendezvous("env://", rank, world_size, timeout=timeout))[0]  # type: ignore[no-any-return]


def attempt() -> str:
    """A prefix for keys, since the store outlives a restart."""
    return f"attempt {settings.text('TORCHELASTIC_RESTART_COUNT') or 0}"


def _rendezvous(
    url: str, timeout: timedelta = default_pg_timeout, **_: object
) -> Iterator[tuple[dist.Store, int, int]]:
    given = dict(parse_qsl(urlparse(url).query))
    rank = int(given.get("rank", ranks.rank()))
    world_size = int(given.get("world_size", -1))
    world_size = world_size if world_size > 0 else ranks.world_size()
    # The store outlives both a destroyed group and a restart, and Gloo would trust its old keys.
    prefix = f"{attempt()} init {next(_inits)}"
    yield dist.PrefixStore(prefix, _connect_store(rank, world_size, timeout)), rank, world_size


@functools.cache
def job_store() -> dist.Store:
    """A store that all ranks share, with or without a process group."""
    if dist.is_initialized():
        default = dist.distributed_c10d._get_default_store()
        if settings.text(STORE_VARIABLE) is None:
            return default
        return _connect_store(ranks.rank(), ranks.world_size(), default.timeout)  # type: ignore[attr-defined]
    return _connect_store(ranks.rank(), ranks.world_size(), default_pg_timeout)


def make_group(
    store: dist.Store, name: str, rank: int, members: Sequence[int], timeout: timedelta
) -> dist.ProcessGroup:
    """A group with the "xla" backend, of which torch.distributed keeps no record."""
    group = dist.ProcessGroup(store, rank, len(members))
    backend = _create(store, name, rank, members, timeout)
    for device in ("xla", "cpu"):
        group._register_backend(torch.device(device), group.BackendType.CUSTOM, backend)
    group._set_default_backend(group.BackendType.CUSTOM)
    group._set_group_name(dist.distributed_c10d.GroupName(name))
    return group


@functools.cache
def _own_group(members: tuple[int, ...]) -> dist.ProcessGroup:
    name, rank = f"ranks {list(members)}", members.index(ranks.rank())
    timeout = job_store().timeout  # type: ignore[attr-defined]
    return make_group(dist.PrefixStore(name, job_store()), name, rank, members, timeout)


def group_of(members: Sequence[int]) -> dist.ProcessGroup:
    """A group of these ranks that needs no init_process_group, and outlives any that is made.

    The first call waits for the other members. Functional collectives find it by its name.
    """
    group = _own_group(tuple(members))
    try:
        c10d._resolve_process_group(group.group_name)
    except RuntimeError:  # New, or forgotten with all the others by destroy_process_group.
        c10d._register_process_group(group.group_name, group)
    return group
