"""Every name of PyTorch/XLA is there, with its signature, and some test uses it."""

import ast
import importlib
import inspect
import operator
import re

import pytest
from interface import EVERYDAY
from support import ROOT

import torch_xla
from torch_xla import _unbuilt


def listed():
    for line in re.sub(r"\n {8}", " ", EVERYDAY).strip().splitlines():
        if not line.startswith(" "):
            module = line
            yield module, "__name__", None
        else:
            name, parenthesis, rest = line.strip().partition("(")
            yield module, name, rest[:-1] if parenthesis else None


def shape_of(function):
    """A mutable default is an empty tuple or None here."""
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, None if p.default in ([], {}, ()) else p.default) for p in parameters]


def test_every_name_has_its_signature():
    for module, name, parameters in listed():
        found = operator.attrgetter(name)(importlib.import_module(module))
        if parameters is not None:
            subject = found.__new__ if name == "ProcessGroupXla" else found
            expected = shape_of(eval(f"lambda {parameters}: None"))
            assert shape_of(subject)[subject is not found :] == expected, f"{module}.{name}"


def test_every_name_is_used_by_a_test_of_its_behaviour():
    used = set()
    files = ["compat/test_*.py", "debugging/*.py", "test_torch_xla.py", "test_disk_cache.py"]
    for path in [
        p
        for name in [*files, "*/test_xm.py", "*/test_adapters.py", "plugins/test_*.py", "spmd/*.py"]
        for p in (ROOT / "tests").glob(name)
    ]:
        for node in ast.walk(ast.parse(path.read_text())):
            used.update(getattr(node, field, None) for field in ("attr", "id", "name"))
    unused = [name for _, name, _ in listed() if not used.issuperset(name.split("."))]
    assert unused == []


def test_what_is_not_built_imports_raises_when_used_and_is_in_the_manual():
    manual = (ROOT / "docs/migrating.md").read_text()
    for module, (_, names) in _unbuilt.NAMES.items():
        for name in names.split():
            with pytest.raises(NotImplementedError, match=f"{name} is not available: .+"):
                getattr(importlib.import_module(f"torch_xla.{module}"), name)(1, option=2)
            assert re.search(f"`{module}` .*`{name}`", manual), name
    assert (
        importlib.import_module("torch_xla.amp.syncfree.adam").Adam is torch_xla.amp.syncfree.Adam
    )
    with pytest.raises(ImportError):
        importlib.import_module("torch_xla.no_such_module")


def test_the_usual_modules_are_attributes_of_the_package():
    assert torch_xla.__version__.startswith("2.9")
    assert torch_xla.core.xla_model.__name__ == "torch_xla.core.xla_model"
    assert torch_xla.runtime.world_size() == 1
