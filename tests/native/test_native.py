"""The layers that know nothing of PyTorch, tested in C++ under sanitizers."""

from pathlib import Path

import pytest
from support.native import run_native

HERE = Path(__file__).parent
IR = ["base/*", "hlo/*", "ir/*", "pjrt/b*", "pjrt/*memory"]
KERNELS = ["kernel", "*attention", "co*", "depthwise", "ge*", "mat*", "microkernel"]
KERNELS += [
    "normalization",
    "packing",
    "pooling",
    "recurrent",
    "resampling",
    "s*",
    "transpose",
    "winograd",
]


def test_stages_are_made_from_a_computation_alone(tmp_path):
    compiling = [f"compile/{name}" for name in ("boundaries", "inlining", "program_text", "stages")]
    assert run_native(HERE / "stages.cpp", IR + compiling, "address", tmp_path) == "passed\n"


def test_gradients_are_planned_into_their_bucket(tmp_path):
    sources = [*IR, "runtime/destinations", "runtime/lifetimes"]
    assert run_native(HERE / "destinations.cpp", sources, "address", tmp_path) == "passed\n"


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_threads_share_a_tape_and_a_launcher(sanitizer, tmp_path):
    sources = [*IR, "trace/*", "runtime/launcher"]
    assert run_native(HERE / "tape.cpp", sources, sanitizer, tmp_path) == "passed\n"


def test_kernels_stay_inside_their_arrays(tmp_path):
    sources = ["base/type", "base/sharding", "hlo/*", *(f"cpu/{name}" for name in KERNELS)]
    assert run_native(HERE / "kernels.cpp", sources, "address", tmp_path) == "passed\n"
