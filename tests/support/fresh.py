"""Runs a function in a process whose device has not started, as settings need."""

import functools
import os

from support.ranks import on_ranks, run_ranks


def _set(environment, _rank):
    os.environ.update(environment)


def run_fresh(function, environment=None, **arguments):
    prepare = functools.partial(_set, {k: str(v) for k, v in (environment or {}).items()})
    return run_ranks(1, function, backend=None, prepare=prepare, timeout=300, **arguments)[0]


def in_fresh_process(**environment):
    return on_ranks(1, backend=None, prepare=functools.partial(_set, environment), timeout=300)
