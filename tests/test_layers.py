"""Dependencies point one way, between folders and between files."""

import graphlib
import re

from support import ROOT

#: Each may include only those before it.
LAYERS = [
    "base",
    "pjrt",
    "hlo",
    "transport",
    "cpu",
    "ir",
    "ops",
    "compile",
    "trace",
    "runtime",
    "debug",
    "tensor",
    "interpret",
    "dispatch",
    "composite",
    "capture",
    "distributed",
    "python",
]


def includes():
    """A header and its source count as one file."""
    graph = {}
    for path in (ROOT / "csrc").glob("*/*.*"):
        name = f"{path.parent.name}/{path.stem}"
        found = re.findall(r'#include "(\w+/\w+)\.h"', path.read_text())
        graph.setdefault(name, set()).update(set(found) - {name})
    return graph


def test_a_folder_includes_only_lower_ones():
    def level(name):
        return LAYERS.index(name.partition("/")[0])

    graph = includes()
    assert {level(name) for name in graph} == set(range(len(LAYERS)))
    assert [(a, b) for a, used in graph.items() for b in used if level(b) > level(a)] == []


def test_files_form_no_cycle():
    graph = includes()
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)
