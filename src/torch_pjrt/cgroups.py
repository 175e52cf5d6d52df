"""The limits that Linux's control groups, of version 1 or 2, put on this process."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def memory_limit() -> int | None:
    """In bytes."""
    limits = [
        int(words[0])
        for folder in _folders("memory")
        for name in ("memory.max", "memory.limit_in_bytes")
        if (words := _words(folder / name)) and words[0].isdecimal()
    ]
    return min(limits, default=None)


def core_limit() -> int | None:
    """The CPU quota, rounded up to whole cores."""
    limits = []
    for folder in _folders("cpu"):
        words = _words(folder / "cpu.max") or [
            *_words(folder / "cpu.cfs_quota_us"),
            *_words(folder / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and words[0].isdecimal():
            limits.append(math.ceil(int(words[0]) / int(words[1])))
    return min(limits, default=None)


def _lines(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return path.read_text(errors="surrogateescape").splitlines()
    return []


def _words(path: Path) -> list[str]:
    return " ".join(_lines(path)).split()


def _folders(controller: str) -> Iterator[Path]:
    """Those of this process's group and of the groups above it, whose limits hold too."""
    groups = {}
    for line in _lines(_PROCESS / "cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in _lines(_PROCESS / "mountinfo"):
        mount, _, source = (part.split() for part in line.partition(" - "))
        kind, options = source[0], source[-1].split(",")
        if kind not in groups or (kind == "cgroup" and controller not in options):
            continue
        root, point = mount[3], Path(mount[4])
        # A container may see only its own part of the hierarchy, mounted as if it were all.
        inner = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else Path()
        yield from (point / part for part in (inner, *inner.parents))
