"""What the environment asks the device to report, for the whole run."""

import os
import sysconfig
from pathlib import Path
from typing import NamedTuple

import torch

from torch_pjrt import ranks, settings

_EVERY_CUT = 2


class Debugging(NamedTuple):
    #: 0 explains nothing, 1 leaves out the cuts that had nothing to report, and 2 explains all.
    explain_level: int
    #: Empty for stderr.
    explain_file: str
    #: Put before each line, to tell the ranks apart.
    explain_prefix: str
    graph_file: str
    graph_format: str
    source_lines: bool
    #: Whether each op's line is noted, even while nothing is being explained.
    notes_sites: bool
    #: What helps a loop that keeps compiling.
    remedy: str
    #: Code whose file name starts with one of these is not the user's.
    library_prefixes: list[str]


def choose(is_cpu: bool) -> Debugging:
    level = settings.explain_level()
    if level is None:
        level = _EVERY_CUT if settings.explain() else 0
    packages = Path(__file__).parents[1]
    folders = [Path(torch.__file__).parent, packages / "torch_pjrt", packages / "torch_xla"]
    folders.append(Path(sysconfig.get_path("stdlib")))
    source_lines = settings.ir_source_lines() or settings.hlo_source_lines()
    remedy = "Keep shapes fixed, by padding for example"
    if is_cpu and settings.executor() == "compile":
        remedy += ", or leave TORCH_PJRT_EXECUTOR unset so that new shapes are interpreted"
    return Debugging(
        min(level, _EVERY_CUT),
        writable_file("PT_XLA_DEBUG_FILE", settings.explain_file() if level else None),
        f"xla rank {ranks.rank()}: " if ranks.world_size() > 1 else "xla: ",
        writable_file("XLA_SAVE_TENSORS_FILE", settings.graph_file()),
        settings.graph_format() or "text",
        source_lines,
        source_lines or settings.executor() == "verify",
        remedy,
        ["<frozen ", "<eval_with_key>", *(f"{folder}{os.sep}" for folder in folders)],
    )


def writable_file(variable: str, path: str | None) -> str:
    """This rank's form of `path`, or nothing for none."""
    if path is None:
        return ""
    own = os.path.abspath(os.path.expanduser(ranks.own_file(path)))
    try:
        Path(own).open("a").close()
    except OSError as error:
        raise ValueError(f"{variable} must name a file that can be written: {error}") from None
    return own
