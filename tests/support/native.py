"""Builds a C++ test with some of the sources, under sanitizers, and runs it."""

import os
import platform

from support import ROOT, run_command

FLAGS = {
    "address": ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "thread": ["-fsanitize=thread"],
}


def run_native(test, patterns, sanitizer, folder, optimization="-O0"):
    """`patterns` choose files of csrc. Returns what the test printed."""
    sources = [path for each in patterns for path in sorted((ROOT / "csrc").glob(f"{each}.cpp"))]
    # As one unit, which is quickest.
    (folder / "all.cpp").write_text("".join(f'#include "{path}"\n' for path in [*sources, test]))
    flags = ["-std=c++20", optimization, "-g1", *FLAGS[sanitizer], f"-I{ROOT / 'csrc'}"]
    run_command([os.environ.get("CXX", "c++"), *flags, folder / "all.cpp", "-o", folder / "test"])
    # Older sanitizers cannot cope with the address randomization of newer kernels. The leak checker
    # needs ptrace, which containers may forbid.
    command = ["setarch", platform.machine(), "-R", folder / "test"]
    done = run_command(command, {"ASAN_OPTIONS": "detect_leaks=0"})
    assert done.stderr == ""
    return done.stdout
