"""Chooses the PJRT plugin and its options, when the device is first used."""

import contextlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import NamedTuple

from torch_pjrt import ranks, settings

_COMPILE_OPTIONS: dict[str, settings.Option] = {
    # XNNPACK caches weights by address, so it would miss every update in place.
    "xla_cpu_use_xnnpack": False,
    # Else minimum and maximum drop NaN.
    "xla_cpu_enable_fast_min_max": False,
    # Else a conversion to bfloat16 and back may be skipped.
    "xla_allow_excess_precision": False,
}


class Plugin(NamedTuple):
    library_path: str
    client_options: dict[str, settings.Option]
    compile_options: dict[str, settings.Option]
    cpu_kernels: bool
    environment: dict[str, str]
    memory_limit: int
    cached_programs: int


def device_type() -> str:
    default = "LIBRARY" if settings.text("PJRT_LIBRARY_PATH") else "CPU"
    return (settings.text("PJRT_DEVICE") or default).upper()


def choose() -> Plugin:
    kind, path = device_type(), settings.text("PJRT_LIBRARY_PATH")
    if kind not in ("CPU", "LIBRARY"):
        raise RuntimeError(
            f"no PJRT plugin is known for PJRT_DEVICE={kind}: expected CPU, or LIBRARY with the "
            "plugin's file in PJRT_LIBRARY_PATH"
        )
    if kind == "LIBRARY" and path is None:
        raise RuntimeError("PJRT_DEVICE=LIBRARY needs the plugin's file in PJRT_LIBRARY_PATH")
    return Plugin(
        path or _cpu_library(),
        {"cpu_device_count": 1} if kind == "CPU" else {},
        _COMPILE_OPTIONS | settings.options("TORCH_PJRT_COMPILE_OPTIONS"),
        settings.flag("TORCH_PJRT_CPU_KERNELS", default=True),
        {"TF_CPP_MIN_LOG_LEVEL": "2", "PJRT_NPROC": str(ranks.cores_per_rank())},
        settings.integer("TORCH_PJRT_MEMORY_LIMIT", least=1)
        or (_host_memory() if kind == "CPU" else sys.maxsize),
        settings.integer("XLA_COMPILATION_CACHE_SIZE", least=1) or 1024,
    )


def _host_memory() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in ("memory.max", "memory/memory.limit_in_bytes"):  # A container's own limit.
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", file).read_text()))
    return min(limits)


def _cpu_library() -> str:
    package = importlib.util.find_spec("xla_plugins")
    for folder in (package and package.submodule_search_locations) or []:
        if (library := Path(folder, "xla_cpu_pjrt", "xla_cpu_pjrt.so")).exists():
            return str(library)
    raise RuntimeError("the PJRT plugin for the CPU is missing: run `pip install xla-cpu-pjrt`")
