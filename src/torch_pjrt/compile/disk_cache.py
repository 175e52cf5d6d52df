"""Where compiled programs are kept between runs, and which machines may share them."""

import hashlib
import os
import platform
import sys
from pathlib import Path
from typing import NamedTuple

from torch_pjrt import _C, ranks, settings

_DEFAULT_MEBIBYTES = 2048
# Of /proc/cpuinfo, on x86-64 and on ARM.
_PROCESSOR_FIELDS = ("vendor_id", "cpu family", "model", "flags", "CPU part", "Features")


class DiskCache(NamedTuple):
    folder: str
    read_only: bool
    capacity_bytes: int
    #: All that decides the machine code, besides a program's text and its options.
    context: str


def choose(plugin_path: str) -> DiskCache | None:
    if (path := settings.disk_cache()) is None:
        return None
    read_only = settings.disk_cache_read_only()
    context = [
        _digest(plugin_path),
        _digest(_C.__file__),  # Programs call its kernels.
        _processor(),
        settings.xla_flags(),
        settings.plugin_threads() or ranks.cores_per_process(),  # Loops are split for this many.
    ]
    capacity = min((settings.disk_cache_mebibytes() or _DEFAULT_MEBIBYTES) << 20, sys.maxsize)
    return DiskCache(usable_folder(path, read_only), read_only, capacity, repr(context))


def usable_folder(path: str | os.PathLike[str], read_only: bool) -> str:
    folder = Path(path).expanduser().absolute()
    try:
        if not read_only:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not os.access(folder, os.W_OK | os.X_OK):
                raise PermissionError(f"{folder} is not writable")
    except OSError as error:
        raise ValueError(
            f"the program cache (XLA_PERSISTENT_CACHE_PATH) needs a writable folder: {error}"
        ) from None
    return str(folder)


def _digest(path: str) -> str:
    if not os.path.isfile(path):  # A name for the loader to search for, or to complain of.
        return path
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _processor() -> list[str]:
    lines = set(Path("/proc/cpuinfo").read_text().splitlines())
    kept = (line for line in lines if line.partition(":")[0].strip() in _PROCESSOR_FIELDS)
    return [platform.machine(), *sorted(kept)]
