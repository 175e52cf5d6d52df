"""A step's ends, and what PyTorch/XLA does at them."""

import contextlib
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch_pjrt import debugging, ranks, settings, steps
from torch_xla import _closures
from torch_xla.debug import metrics

# A `with` statement makes a new object each time round, so its graphs are kept by its line.
_graphs_by_line: defaultdict[tuple[str, int], set[int]] = defaultdict(set)
_graphs_by_function = WeakKeyDictionary[Callable[..., Any], set[int]]()
_traced = ranks.per_rank(threading.Event)


def sync(wait: bool = False, reset_scope: bool = True) -> None:
    """Launches all that has been recorded, then runs the step closures."""
    end_step("sync() was called", wait)


def end_step(cause: str, wait: bool = False) -> None:
    steps.end_step(cause, wait)
    if (path := settings.metrics_file()) is not None:
        _append_metrics(path)
    _closures.run_queued()


def end_traced_step() -> None:
    end_step("a StepTrace ended")
    _traced().set()


def end_batch() -> None:
    """A loader's sync, unless a StepTrace has just made one."""
    if not _traced().is_set():
        end_step("the loader went on to the next batch")
    _traced().clear()


def _append_metrics(path: str) -> None:
    report = f"[MetricsData; step={metrics.counter_value('MarkStep')}]\n{metrics.metrics_report()}"
    if path.upper() in ("STDOUT", "STDERR"):
        print(report, file=getattr(sys, path.lower()))
        return
    with Path(debugging.writable_file("XLA_METRICS_FILE", path)).open("a") as file:
        print(report, file=file)


class _Compiled(contextlib.ContextDecorator):
    def __init__(self, name: str, full_graph: bool, limit: int | None, graphs: set[int]) -> None:
        self._name, self._full_graph, self._limit, self._graphs = name, full_graph, limit, graphs
        self._entered: list[tuple[contextlib.ExitStack, steps.Region]] = []

    def __enter__(self) -> None:
        end_step(f"{self._name} began")
        stack = contextlib.ExitStack()
        stack.callback(end_step, f"{self._name} ended")
        self._entered.append((stack, stack.enter_context(steps.region(self._full_graph))))

    def __exit__(self, error_type: object, *_: object) -> None:
        stack, region = self._entered.pop()
        stack.close()
        if self._limit is None or error_type is not None or region.fingerprint in self._graphs:
            return
        if len(self._graphs) >= self._limit:
            raise RuntimeError(
                f"{self._name} recorded more than max_different_graphs={self._limit} different "
                "graphs; torch_pjrt.explain() shows where they differ"
            )
        self._graphs.add(region.fingerprint)


def _graphs_of(function: Callable[..., Any]) -> set[int]:
    """They belong to the function, however often it is wrapped."""
    try:
        return _graphs_by_function.setdefault(function, set())
    except TypeError:  # It has no hash, or takes no weak reference.
        return set()


def compile(
    f: Callable[..., Any] | None = None,
    full_graph: bool = False,
    name: str | None = None,
    max_different_graphs: int | None = None,
) -> Any:
    """Makes one step of a function or of a `with` block, by syncing at both ends. Not Dynamo.

    With `full_graph`, whatever would end the program in between is an error.
    """
    if max_different_graphs is not None and max_different_graphs < 1:
        raise ValueError(f"max_different_graphs must be at least 1, got {max_different_graphs}")
    if f is not None and not callable(f):
        raise TypeError(f"compile: expected a function or a module, got {type(f).__name__}")
    title = f"torch_xla.compile({name or getattr(f, '__name__', '')})"
    if f is not None:
        return _Compiled(title, full_graph, max_different_graphs, _graphs_of(f))(f)
    caller = sys._getframe(1)
    graphs = _graphs_by_line[caller.f_code.co_filename, caller.f_lineno]
    return _Compiled(title, full_graph, max_different_graphs, graphs)


def step() -> Any:
    return compile()
