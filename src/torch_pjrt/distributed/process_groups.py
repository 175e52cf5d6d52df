"""Registers the "xla" backend and its init methods, and makes groups for code that has none."""

import functools
import os
import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from torch_pjrt import _C, plugin, ranks, stores
from torch_pjrt.stores import attempt, job_store

__all__ = ["attempt", "gather_bytes", "group_of", "job_store", "make_group", "register"]

# By their members, and then by rank.
_own_groups = ranks.per_launch(dict[tuple[int, ...], dict[int, dist.ProcessGroup]])
_making_groups = threading.Lock()


def register() -> None:
    # Without "cpu", barrier and the object collectives would find no backend.
    dist.Backend.register_backend(
        "xla", _create_for_c10d, extended_api=True, devices=["xla", "cpu"]
    )
    _C.set_world_group_finder(_world_group_name)
    for scheme in ("xla", "pjrt"):
        dist.register_rendezvous_handler(scheme, stores.rendezvous)


def _world_group_name() -> str:
    is_ours = dist.is_initialized() and "xla:xla" in dist.get_backend_config()
    world = dist.group.WORLD if is_ours else None
    return (world or group_of(range(ranks.world_size()))).group_name


def _create(
    store: dist.Store, name: str, rank: int, members: Sequence[int], timeout: timedelta
) -> _C.Backend:
    make_gloo = functools.partial(_make_lazy_gloo, timeout)
    backend = _C.Backend(store, name, rank, members, timeout, make_gloo)
    ranks.note_neighbours(backend.local_size)
    if backend.sharing_failure:
        _warn_once(backend.sharing_failure)
    if not _C.is_running() and len(members) == ranks.place().count > 1 and _joins_processes():
        with stores.meeting_at(store, rank, len(members)):
            _C.device_count()  # It starts the plugin, which waits for all ranks: all are here.
    return backend


def _make_lazy_gloo(
    timeout: timedelta, store: dist.Store, rank: int, size: int, interface: str
) -> c10d.Backend:
    """Gloo as PyTorch would set it up, but that it connects only the ranks that use each other."""
    gloo: Any = c10d.ProcessGroupGloo  # Its stubs lack the options.
    transport = os.environ.get("GLOO_DEVICE_TRANSPORT") or "TCP"
    if transport == "TCP_TLS":
        warnings.warn(
            "GLOO_DEVICE_TRANSPORT=TCP_TLS does not encrypt the xla backend's send, recv, gather, "
            "scatter and all_to_all",
            stacklevel=1,
        )
    is_lazy = transport == "TCP"  # The others cannot be.
    options = gloo._Options()
    if interface:
        options._devices = [gloo.create_device(interface=interface, lazy_init=is_lazy)]
    else:
        options._devices = [gloo.create_default_device(lazy_init=is_lazy)]
    options._timeout = timeout
    options._threads = 1
    backend: c10d.Backend = gloo(store, rank, size, options)
    return backend


def _joins_processes() -> bool:
    try:
        return plugin.description().joins_processes
    except RuntimeError:  # That is for the first xla tensor to raise, if one is ever made.
        return False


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


def _own_group(members: tuple[int, ...]) -> dist.ProcessGroup:
    name, store = f"ranks {list(members)}", job_store()

    def make(rank: int) -> dist.ProcessGroup:
        own_store, timeout = dist.PrefixStore(name, store), store.timeout  # type: ignore[attr-defined]
        return make_group(own_store, name, members.index(rank), members, timeout)

    def make_on_device(rank: int) -> dist.ProcessGroup:
        _C.set_device(rank)
        return make(rank)

    groups = _own_groups()
    if ranks.are_threads():
        # One thread makes every member's. Waiting for the others could deadlock, as this one may
        # be holding the lock under which Dynamo compiles.
        with _making_groups:
            if members not in groups:
                with ThreadPoolExecutor(len(members)) as pool:
                    made = pool.map(make_on_device, members)
                    groups[members] = dict(zip(members, made, strict=True))
    elif members not in groups:
        groups[members] = {ranks.rank(): make(ranks.rank())}
    return groups[members][ranks.rank()]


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


def gather_bytes(members: Sequence[int], payload: bytes) -> list[bytes]:
    """Every member's payload, whatever its size."""
    group = group_of(members)
    sizes = [torch.empty(1, dtype=torch.int64, device="cpu") for _ in members]
    group.allgather([sizes], [torch.tensor([len(payload)], device="cpu")]).wait()
    parts = [torch.empty(int(size), dtype=torch.uint8, device="cpu") for size in sizes]
    parts[group.rank()].numpy()[:] = memoryview(payload)
    group.allgather([parts], [parts[group.rank()]]).wait()
    return [part.numpy().tobytes() for part in parts]
