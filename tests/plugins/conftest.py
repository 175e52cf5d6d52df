import os
from pathlib import Path

import pytest
from support import run_command

from torch_pjrt.plugins import discovery


@pytest.fixture(scope="session")
def abacus(tmp_path_factory):
    """The variables that choose the plugin in abacus.cpp."""
    inner, built = Path(discovery.library("CPU")), tmp_path_factory.mktemp("abacus") / "abacus.so"
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{inner.parent / 'include'}"]
    source = Path(__file__).with_name("abacus.cpp")
    run_command([os.environ.get("CXX", "c++"), *flags, source, "-o", built, "-ldl"])
    return {"PJRT_DEVICE": "LIBRARY", "PJRT_LIBRARY_PATH": str(built), "ABACUS_INNER": str(inner)}
