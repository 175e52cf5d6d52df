"""How patches are applied, and that none lacks a test."""

import importlib
import runpy
import types
import warnings
from pathlib import Path

import pytest
from needed import COVERED
from support import ROOT

from torch_pjrt.patches.registry import PATCHES, Add, Patch, Put, Replace


def test_every_patch_has_a_scenario_and_a_reason():
    for path in Path(__file__).parent.glob("test_*.py"):
        importlib.import_module(path.stem)
    assert {each.name for each in PATCHES} == COVERED
    assert all(each.editor.__doc__ for each in PATCHES)


def test_the_manual_lists_the_patches():
    page = runpy.run_path(str(ROOT / "tools/list_patches.py"))["page"]()
    assert (ROOT / "docs/patches.md").read_text() == page


def half_fitting(module):
    yield Replace(module, "kept", 2)
    yield Add(module, "new", 3)
    yield Put(module.table, "key", 4)
    yield Replace(module, "renamed", 5)


def test_a_patch_that_does_not_fit_warns_once_and_changes_nothing():
    module, patch = types.SimpleNamespace(kept=1, table={}), Patch(half_fitting, "library")
    with pytest.warns(UserWarning, match="version of library.*half_fitting.*renamed") as caught:
        patch.apply(module)
    assert (len(caught), vars(module)) == (1, {"kept": 1, "table": {}})
    with warnings.catch_warnings(action="error"):
        patch.apply(module)
    assert "renamed" in patch.failure


def test_a_library_is_patched_once_whole_even_if_it_is_what_imports_torch(tmp_path, monkeypatch):
    (tmp_path / "early_library.py").write_text(
        "from torch_pjrt._import_hook import after_import\n"
        "after_import(__name__, lambda module: module.patches.append(1))\n"
        "patches = []\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.import_module("early_library").patches == [1]
