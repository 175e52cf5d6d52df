"""Runs clang-tidy on all the C++, a file to a core, with the flags of `make install`'s build."""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
# GCC's precompiled header means nothing to clang, and each file includes what it uses anyway.
GCC_ONLY = re.compile(r"-Winvalid-pch|-include \S+| -o \S+| -c \S+")


def flags_by_file() -> dict[Path, list[str]]:
    entries = json.loads((ROOT / "build" / "compile_commands.json").read_text())
    flags = {
        Path(entry["file"]): shlex.split(GCC_ONLY.sub(" ", entry["command"]))[1:]
        for entry in entries
        if Path(entry["file"]).is_relative_to(ROOT / "csrc")
    }
    without_torch = flags[ROOT / "csrc" / "transport" / "engine.cpp"]
    return flags | dict.fromkeys((ROOT / "tests").rglob("*.cpp"), without_torch)


def is_clean(source: Path, flags: list[str]) -> bool:
    command = ["clang-tidy", "--quiet", str(source), "--", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(done.stdout, done.stderr, flush=True)
    return done.returncode == 0


def main() -> int:
    """Arguments, if any, choose the files whose paths contain one of them."""
    words = sys.argv[1:] or [""]
    chosen = {
        path: flags for path, flags in flags_by_file().items() if any(w in str(path) for w in words)
    }
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        clean = list(pool.map(is_clean, chosen, chosen.values()))
    print(f"clang-tidy: {sum(clean)} of {len(clean)} files are clean")
    return 0 if clean and all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
