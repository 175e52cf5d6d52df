"""A scenario shows that a patch is needed: it fails without the patch, and passes with it."""

import contextlib
import functools
import importlib
import sys

import pytest

from torch_pjrt.patches.registry import PATCHES, Add

#: The names of the patches that have a scenario.
COVERED = set()


def _restore_imported_copies(name, patched, stock, stack):
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get(name) is patched and callable(patched):
            Add(module, name, stock).make(stack)


@contextlib.contextmanager
def without(name):
    chosen = [each for each in PATCHES if each.name == name]
    assert chosen, f"no patch is named {name}"
    with contextlib.ExitStack() as stack:
        for each in chosen:
            module = importlib.import_module(each.target)
            patched = dict(vars(module))
            stack.enter_context(each.lifted())
            for key, value in patched.items():
                if vars(module).get(key, value) is not value:
                    _restore_imported_copies(key, value, vars(module)[key], stack)
        yield


def needs(name):
    """For a scenario that can run twice in one process."""
    COVERED.add(name)

    def decorate(scenario):
        @functools.wraps(scenario)
        def test(**fixtures):
            with without(name), pytest.raises((Exception, pytest.fail.Exception)):
                scenario(**fixtures)
            scenario(**fixtures)

        return test

    return decorate
