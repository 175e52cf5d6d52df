"""Launching ranks on a budget. Only `make test-full` has XLA optimize their programs."""

import functools
import os

import pytest
from support import FULL, ranks

_OPTIONS = "xla_cpu_use_fusion_emitters=false,xla_backend_optimization_level=0"
ENVIRONMENT = {} if FULL else {"TORCH_PJRT_COMPILE_OPTIONS": _OPTIONS}

full_only = pytest.mark.skipif(not FULL, reason="only `make test-full` has the time")


def compile_quickly(_rank):
    os.environ.update(ENVIRONMENT)


on_ranks = functools.partial(ranks.on_ranks, prepare=compile_quickly)
run_ranks = functools.partial(ranks.run_ranks, prepare=compile_quickly)
