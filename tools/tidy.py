"""Runs clang-tidy on all the C++, a unit to a core, with the flags of `make install`'s build."""

import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
BUILD = ROOT / "build"
FILES = re.compile(r" -o \S+| -c \S+| -include \S+| -Winvalid-pch")
INCLUDED = re.compile(r'#include "(.+\.cpp)"')


def flags_by_file() -> dict[Path, list[str]]:
    """The build has units that include several files. Its precompiled header is GCC's."""
    flags: dict[Path, list[str]] = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        unit = Path(entry["file"])
        if "cmake_pch" not in unit.name:
            own = shlex.split(FILES.sub(" ", entry["command"]))[1:]
            flags |= dict.fromkeys(map(Path, INCLUDED.findall(unit.read_text()) or [unit]), own)
    without_torch = flags[ROOT / "csrc/pjrt/client.cpp"]
    xla_headers = Path(sysconfig.get_path("platlib"), "jaxlib", "include")
    for_tests = [*without_torch, "-isystem", str(xla_headers)]
    return flags | dict.fromkeys((ROOT / "tests").rglob("*.cpp"), for_tests)


def flags_by_unit() -> dict[Path, list[str]]:
    """Most of the time goes on headers, so folders with the same flags are checked together."""
    groups: dict[tuple[str, ...], list[Path]] = {}
    units = {}
    for file, flags in flags_by_file().items():
        if file.is_relative_to(ROOT / "tests"):
            units[file] = flags
        else:
            # Split in two, so that two cores finish together.
            is_upper = file.parent.name in ("distributed", "python", "ops", "debug")
            groups.setdefault((str(is_upper), *flags), []).append(file)
    for number, ((_, *flags), files) in enumerate(groups.items()):
        unit = BUILD / f"tidy_{number}.cpp"
        unit.write_text("".join(f'#include "{file}"  // NOLINT\n' for file in files))
        units[unit] = flags
    return dict(sorted(units.items(), key=lambda unit: "torch/include" not in str(unit[1])))


def is_clean(source: Path, flags: list[str]) -> bool:
    command = ["clang-tidy", "--quiet", str(source), "--", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(done.stdout, done.stderr, flush=True)
    return done.returncode == 0


def main() -> int:
    """Arguments, if any, choose the files whose paths contain one of them."""
    if words := sys.argv[1:]:
        chosen = {
            f: flags for f, flags in flags_by_file().items() if any(w in str(f) for w in words)
        }
    else:
        chosen = flags_by_unit()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        clean = list(pool.map(is_clean, chosen, chosen.values()))
    print(f"clang-tidy: {sum(clean)} of {len(clean)} units are clean")
    return 0 if clean and all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
