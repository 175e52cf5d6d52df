"""Chooses the PJRT plugin and its options, when the device is first used."""

import contextlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torch_pjrt import debugging, disk_cache, ranks, settings

_COMPILE_OPTIONS: dict[str, settings.Option] = {
    # XNNPACK caches weights by address, so it would miss every update in place.
    "xla_cpu_use_xnnpack": False,
    # Else minimum and maximum drop NaN.
    "xla_cpu_enable_fast_min_max": False,
    # Else a conversion to bfloat16 and back may be skipped.
    "xla_allow_excess_precision": False,
    "xla_cpu_prefer_vector_width": 512,
}


class Plugin(NamedTuple):
    library_path: str
    client_options: dict[str, settings.Option]
    compile_options: dict[str, settings.Option]
    cpu_kernels: bool
    longest_stage: int
    environment: dict[str, str]
    memory_limit: int
    cached_programs: int
    disk_cache: disk_cache.DiskCache | None
    donates: bool
    debugging: debugging.Debugging


class Library(NamedTuple):
    path: str
    client_options: dict[str, settings.Option]


class Kind(NamedTuple):
    """What a value of PJRT_DEVICE stands for."""

    #: Called just before the library is loaded.
    prepare: Callable[[], Library]
    count_devices: Callable[[], int]


def register(name: str, kind: Kind) -> None:
    _kinds[name.upper()] = kind


def is_known(name: str) -> bool:
    return name in _kinds


def device_type() -> str | None:
    if (name := settings.device()) is not None:
        return name.upper()
    if not settings.select_default_device():
        return None
    return "LIBRARY" if settings.library_path() else "CPU"


def local_device_count() -> int:
    """How many ranks this host has devices for. It does not start the runtime."""
    return _chosen_kind().count_devices()


def choose() -> Plugin:
    settings.check_all()
    _check_what_cannot_be_honoured()
    library = _chosen_kind().prepare()
    return Plugin(
        library.path,
        library.client_options,
        _COMPILE_OPTIONS | settings.compile_options(),
        settings.cpu_kernels(),
        # On an accelerator a launch costs more, and XLA has more to gain from seeing all.
        settings.stage_ops() or (96 if device_type() == "CPU" else 2048),
        {"TF_CPP_MIN_LOG_LEVEL": "2", "PJRT_NPROC": str(ranks.cores_per_rank())},
        settings.memory_limit() or (_host_memory() if device_type() == "CPU" else sys.maxsize),
        settings.cached_programs() or 1024,
        disk_cache.choose(library.path),
        settings.donation(),
        debugging.choose(),
    )


def installed_libraries() -> list[Path]:
    """The files of the installed plugin packages, none of which is imported or loaded."""
    packages = filter(None, map(importlib.util.find_spec, ("xla_plugins", "jax_plugins")))
    folders = (folder for each in packages for folder in each.submodule_search_locations or [])
    return [library for folder in folders for library in sorted(Path(folder).glob("*/*.so"))]


def _chosen_kind() -> Kind:
    if (name := device_type()) is None:
        raise RuntimeError("PJRT_SELECT_DEFAULT_DEVICE is off, so set PJRT_DEVICE, such as to CPU")
    if name not in _kinds:
        raise RuntimeError(
            f"no PJRT plugin is known for PJRT_DEVICE={name}: expected {' or '.join(_kinds)}; "
            "LIBRARY takes the plugin's file from PJRT_LIBRARY_PATH"
        )
    return _kinds[name]


def _check_what_cannot_be_honoured() -> None:
    for name in filter(settings.flag, settings.SPMD):
        raise NotImplementedError(f"{name} asks for SPMD, which is not available")
    for name in filter(settings.flag, settings.NARROWER_DTYPES):
        warnings.warn(
            f"{name} has no effect: a tensor has the dtype that it says. Convert the model and its "
            "inputs, or use torch.autocast",
            stacklevel=1,
        )


def _host_memory() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in ("memory.max", "memory/memory.limit_in_bytes"):  # A container's own limit.
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", file).read_text()))
    return min(limits)


def _cpu_library() -> Library:
    installed = (str(path) for path in installed_libraries() if path.name == "xla_cpu_pjrt.so")
    if (path := settings.library_path() or next(installed, None)) is None:
        raise RuntimeError("the PJRT plugin for the CPU is missing: run `pip install xla-cpu-pjrt`")
    return Library(path, {"cpu_device_count": 1})


def _named_library() -> Library:
    if (path := settings.library_path()) is None:
        raise RuntimeError("PJRT_DEVICE=LIBRARY needs the plugin's file in PJRT_LIBRARY_PATH")
    return Library(path, {})


def _requested_ranks() -> int:
    return settings.cpu_devices() or 1


_kinds = {
    "CPU": Kind(_cpu_library, _requested_ranks),
    "LIBRARY": Kind(_named_library, _requested_ranks),
}
