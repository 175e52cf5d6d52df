import pytest
import torch
from support import ROOT, SEED, settle

from torch_pjrt import plugin

# The others are about the CPU plugin, or about starting one.
FILES_FOR_ANY_PLUGIN = (
    "conformance/test_*_db.py",
    "distributed/test_collectives.py",
    "distributed/test_ddp.py",
    "distributed/test_random_sequences.py",
    "plugins/test_export.py",
    "plugins/test_native_collectives.py",
    "test_compile.py",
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
    if plugin.device_type() == "CPU":
        return
    files = {path for name in FILES_FOR_ANY_PLUGIN for path in (ROOT / "tests").glob(name)}
    config.hook.pytest_deselected(items=[item for item in items if item.path not in files])
    items[:] = [item for item in items if item.path in files]


@pytest.fixture(autouse=True)
def _fresh_device():
    torch.manual_seed(0)
    settle()
