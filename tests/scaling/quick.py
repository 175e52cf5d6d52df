"""Launching ranks on a budget."""

import functools
import os

import pytest
from support import FULL, QUICK, ranks

full_only = pytest.mark.skipif(not FULL, reason="only `make test-full` has the time")


def compile_quickly(_rank):
    os.environ.update(QUICK)


on_ranks = functools.partial(ranks.on_ranks, prepare=compile_quickly)
run_ranks = functools.partial(ranks.run_ranks, prepare=compile_quickly)
