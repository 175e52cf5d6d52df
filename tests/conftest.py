import os

import pytest
import torch
from support import ROOT, SEED, settle

from torch_pjrt import _C, plugin

# A small test runs once, so with the default executor it would never reach XLA. Child processes
# inherit this.
os.environ["TORCH_PJRT_EXECUTOR"] = "compile"
# Else a GPU's convolutions would not have the CPU's precision.
torch.backends.cudnn.allow_tf32 = False
FILES_FOR_BOTH_EXECUTORS = (
    "conformance/test_*_db.py",
    "distributed/test_collectives.py",
    "distributed/test_ddp.py",
    "distributed/test_random_sequences.py",
    "distributed/test_faults.py",
    "scaling/test_fully_shard.py",
    "test_compile.py",
    "test_control_flow.py",
    "test_donation.py",
    "test_errors.py",
    "test_kernel_shapes.py",
    "test_ops.py",
    "test_optimizers.py",
    "test_out_of_memory.py",
    "test_random.py",
    "test_training.py",
    "test_values.py",
    "test_views.py",
)

# The others are about the CPU plugin, or about starting one.
FILES_FOR_ANY_PLUGIN = (
    "conformance/test_*_db.py",
    "distributed/test_collectives.py",
    "distributed/test_ddp.py",
    "distributed/test_random_sequences.py",
    "plugins/test_export.py",
    "plugins/test_native_collectives.py",
    "test_attention.py",
    "test_compile.py",
    "test_control_flow.py",
    "test_donation.py",
    "test_errors.py",
    "test_fallback.py",
    "test_ops.py",
    "test_optimizers.py",
    "test_programs.py",
    "test_random.py",
    "test_training.py",
    "test_views.py",
)


def pytest_report_header():
    return f"PJRT_DEVICE={plugin.device_type()} TORCH_PJRT_TEST_SEED={SEED}"


def pytest_collection_modifyitems(config, items):
    for item in items:
        mark = item.get_closest_marker("xfail")
        if mark and "[interpret" in item.name:
            # The CPU's kernels do not share the faults of the lowerings.
            item.add_marker(pytest.mark.xfail(**{**mark.kwargs, "strict": False}), append=False)
    if plugin.device_type() == "CPU":
        return
    files = {path for name in FILES_FOR_ANY_PLUGIN for path in (ROOT / "tests").glob(name)}
    config.hook.pytest_deselected(items=[item for item in items if item.path not in files])
    items[:] = [item for item in items if item.path in files]


def pytest_generate_tests(metafunc):
    is_listed = any(metafunc.definition.path.match(name) for name in FILES_FOR_BOTH_EXECUTORS)
    is_about_xla = metafunc.definition.get_closest_marker("compiled_only")
    if is_listed and not is_about_xla and plugin.device_type() == "CPU":
        metafunc.parametrize("executor", ["compile", "interpret"], indirect=True)


@pytest.fixture(autouse=True)
def executor(request, monkeypatch):
    name = getattr(request, "param", "compile")
    monkeypatch.setenv("TORCH_PJRT_EXECUTOR", name)
    _C.set_executor(name)
    torch.manual_seed(0)
    settle()
    return name
