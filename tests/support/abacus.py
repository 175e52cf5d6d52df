"""The test plugin. As a program it runs pytest with it, and with the CUDA compiler behind it."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from support import ROOT, run_command
from torch_pjrt.plugins import discovery
from torch_pjrt.plugins.gpus import GPUS

#: `make test` installs the CUDA compiler here, where neither JAX nor a test finds it by chance.
CUDA_COMPILER = Path(sys.prefix, "cuda-compiler")


def build(folder):
    """Returns the variables that choose it."""
    inner, built = Path(discovery.library("CPU")), folder / "abacus.so"
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{inner.parent / 'include'}"]
    source = ROOT / "tests/plugins/abacus.cpp"
    run_command([os.environ.get("CXX", "c++"), *flags, source, "-o", built, "-ldl"])
    return {"PJRT_DEVICE": "LIBRARY", "PJRT_LIBRARY_PATH": str(built), "ABACUS_INNER": str(inner)}


def cuda_library():
    if not CUDA_COMPILER.exists() and not os.environ.get("CI"):
        pytest.skip("`make test` installs the CUDA compiler")
    (library,) = CUDA_COMPILER.glob("jax_plugins/*/xla_cuda_plugin.so")
    return str(library)


def as_h100(variables):
    return variables | {
        "PJRT_DEVICE": "CUDA",
        "ABACUS_CUDA": cuda_library(),
        "ABACUS_GPU": GPUS["h100"].target_config(),
        # The CPU plugin could not run it.
        "TORCH_PJRT_CUDNN_ATTENTION": "0",
    }


def logged(kind):
    lines = Path(os.environ["ABACUS_LOG"]).read_text().splitlines()
    return [line.removeprefix(f"{kind} ") for line in lines if line.startswith(f"{kind} ")]


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(as_h100(build(Path(folder))), ABACUS_LOG=f"{folder}/log")
        Path(folder, "log").touch()
        status = pytest.main(sys.argv[1:])
        accepted, refused = map(logged("cuda").count, ("accepted", "refused"))
    print(f"The CUDA compiler accepted {accepted} programs for sm_90a, and refused {refused}.")
    return status or int(accepted == 0)


if __name__ == "__main__":
    sys.exit(main())
