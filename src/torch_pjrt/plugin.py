"""Chooses the PJRT plugin and its options, when the device is first used."""

import os
import warnings
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from torch_pjrt import cgroups, debugging, ranks, settings, stores
from torch_pjrt.compile import disk_cache
from torch_pjrt.plugins import descriptions, discovery
from torch_pjrt.plugins.descriptions import Description
from torch_pjrt.spmd import mode

__all__ = ["Description", "register"]

# The builds of the CPU plugin that are known to free, by `free` alone, all that they get from
# `posix_memalign`. Redirecting those two in any other could corrupt its heap.
_POOLED_PACKAGE, _POOLED_VERSIONS = "xla-cpu-pjrt", ("0.0.1",)

_described = dict(descriptions.BUILT_IN)


class Setup(NamedTuple):
    """As csrc/runtime/setup.h describes it."""

    library_path: str
    client_options: descriptions.ClientOptions
    store: dist.Store | None
    environment: dict[str, str]
    advice: str
    local_rank: int | None
    missing_dtypes: tuple[torch.dtype, ...]
    may_use_cudnn: bool
    compile_options: dict[str, settings.Option]
    tentative_options: dict[str, settings.Option]
    deterministic_options: dict[str, settings.Option]
    cpu_kernels: bool
    has_amx: bool
    longest_stage: int
    memory_limit: int | None
    host_memory: int
    pools_memory: bool
    cached_programs: int
    disk_cache: disk_cache.DiskCache | None
    donates: bool
    has_spare_core: bool
    debugging: debugging.Debugging
    executor: str


def register(name: str, description: Description) -> None:
    """Makes `name`, in any letter case, a value of PJRT_DEVICE."""
    _described[name.upper()] = description


def is_registered(name: str) -> bool:
    return name in _described


def device_type() -> str | None:
    if (name := settings.device()) is not None:
        return "CUDA" if name.upper() == "GPU" else name.upper()
    if not settings.select_default_device():
        return None
    if settings.library_path():
        return "LIBRARY"
    if discovery.tpu_chip_count() and (settings.tpu_library_path() or discovery.library("TPU")):
        return "TPU"
    return "CUDA" if discovery.gpu_count() and discovery.library("CUDA") else "CPU"


def description() -> Description:
    if (name := device_type()) is None:
        raise RuntimeError("PJRT_SELECT_DEFAULT_DEVICE is off, so set PJRT_DEVICE, such as to CPU")
    if name in _described:
        return _described[name]
    if discovery.library(name) is not None:
        return descriptions.generic(name, "it has been uninstalled")
    known = dict.fromkeys([*_described, *(found for found, _ in discovery.libraries())])
    raise RuntimeError(
        f"no PJRT plugin is known for PJRT_DEVICE={name}: expected {' or '.join(known)}; "
        "LIBRARY takes the plugin's file from PJRT_LIBRARY_PATH"
    )


def local_device_count() -> int:
    """How many ranks this host has devices for. It does not start the runtime."""
    counted = description().count_devices()
    return (settings.cpu_devices() if counted is None else counted) or 1


def expected_device_count() -> int:
    """How many of them this process will have."""
    return local_device_count() if ranks.place().is_alone else 1


def choose() -> Setup:
    settings.check_all()
    _check_what_cannot_be_honoured()
    mode.apply_settings()
    chosen, place = description(), ranks.place()
    client_options = {**chosen.client_options(place), **settings.client_options()}
    if isinstance(fraction := client_options.get("memory_fraction"), int):
        client_options["memory_fraction"] = float(fraction)  # The plugin checks the type.
    path = chosen.library()
    defaults = {"TF_CPP_MIN_LOG_LEVEL": "2", "PJRT_NPROC": str(ranks.cores_per_process())}
    environment = {name: value for name, value in defaults.items() if name not in os.environ}
    environment |= chosen.environment(place)
    # Trying options takes a compilation, which is also what makes XLA read XLA_FLAGS.
    is_sure = (
        device_type() == "CPU" and not settings.library_path() and "XLA_FLAGS" not in environment
    )
    return Setup(
        library_path=path,
        client_options=client_options,
        store=stores.for_plugin() if chosen.joins_processes and place.count > 1 else None,
        environment=environment,
        advice=chosen.advice(),
        local_rank=None if place.is_alone else place.local_index,
        missing_dtypes=chosen.missing_dtypes,
        compile_options={**(chosen.compile_options if is_sure else {})}
        | settings.compile_options(),
        tentative_options={} if is_sure else dict(chosen.compile_options),
        deterministic_options=dict(chosen.deterministic_options),
        may_use_cudnn=settings.cudnn_attention(),
        cpu_kernels=settings.cpu_kernels(),
        has_amx=torch.cpu._is_amx_tile_supported(),
        longest_stage=settings.stage_ops() or chosen.stage_ops,
        memory_limit=settings.memory_limit(),
        host_memory=_host_memory(place),
        pools_memory=settings.memory_pool() and _allocates_as_we_know(path),
        cached_programs=settings.cached_programs() or 1024,
        disk_cache=disk_cache.choose(path),
        donates=settings.donation(),
        has_spare_core=ranks.cores_per_process() > 1,
        debugging=debugging.choose(is_cpu=device_type() == "CPU"),
        executor=settings.executor() or "auto",
    )


def _check_what_cannot_be_honoured() -> None:
    for name in filter(settings.flag, settings.NARROWER_DTYPES):
        warnings.warn(
            f"{name} has no effect: a tensor has the dtype that it says. Convert the model and its "
            "inputs, or use torch.autocast",
            stacklevel=1,
        )


def _host_memory(place: ranks.Place) -> int:
    """Others' use of the machine shows in what it has left. A group's limit has to be divided."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = cgroups.memory_limit()
    return machine if limit is None or limit >= machine else limit // place.local_count


def _allocates_as_we_know(library: str) -> bool:
    return any(
        package.version in _POOLED_VERSIONS
        and Path(library).resolve() in (Path(f.locate()).resolve() for f in package.files or [])
        for package in metadata.distributions(name=_POOLED_PACKAGE)
    )
