"""Runs clang-tidy on all the C++, a unit to a core, with the flags of `make install`'s build."""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
FILES = re.compile(r" -o \S+| -c \S+")
INCLUDED = re.compile(r'#include "(.+\.cpp)"')


def flags_by_unit() -> dict[Path, list[str]]:
    """A layer's unit includes all its files."""
    entries = json.loads((ROOT / "build" / "compile_commands.json").read_text())
    flags = {Path(e["file"]): shlex.split(FILES.sub(" ", e["command"]))[1:] for e in entries}
    without_torch = next(each for unit, each in flags.items() if "foundation" in str(unit))
    return flags | dict.fromkeys((ROOT / "tests").rglob("*.cpp"), without_torch)


def flags_by_file(words: list[str]) -> dict[Path, list[str]]:
    return {
        Path(file): flags
        for unit, flags in flags_by_unit().items()
        for file in INCLUDED.findall(unit.read_text()) or [str(unit)]
        if any(word in file for word in words)
    }


def is_clean(source: Path, flags: list[str]) -> bool:
    command = ["clang-tidy", "--quiet", str(source), "--", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(done.stdout, done.stderr, flush=True)
    return done.returncode == 0


def main() -> int:
    """Arguments, if any, choose the files whose paths contain one of them."""
    chosen = flags_by_file(sys.argv[1:]) if sys.argv[1:] else flags_by_unit()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        clean = list(pool.map(is_clean, chosen, chosen.values()))
    print(f"clang-tidy: {sum(clean)} of {len(clean)} units are clean")
    return 0 if clean and all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
