"""PyTorch's higher-order ops, as control flow inside the program. Autograd sits above these."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch._C import DispatchKey

from torch_pjrt.loops import bodies, branches, trees
from torch_pjrt.patches.registry import Edits, Put, patch


def _lower(op: Any, on_device: Callable[..., Any]) -> Edits:
    in_python = op.py_kernels[DispatchKey.CompositeExplicitAutograd]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        try:
            bodies.require(not any(kwargs.values()))  # They ask for writes to the operands.
            return on_device(*args)
        except bodies.NotCapturableError:
            bodies.count_fallback()
        return in_python(*args, **kwargs)

    yield Put(op.py_kernels, DispatchKey.XLA, kernel)
    yield Put(op._dispatch_cache, DispatchKey.XLA, kernel)


@patch("torch._higher_order_ops.cond")
def branch_on_the_device(module: ModuleType) -> Edits:
    """`torch.cond` would read its predicate."""

    def cond(predicate: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
        made: list[trees.Tree] = []

        def run(branch: Callable[..., Any]) -> list[torch.Tensor]:
            made.append(trees.Tree(branch(*operands)))
            bodies.require(made[-1].form == made[0].form)
            return made[-1].leaves

        results = branches.cond(predicate, lambda: run(if_true), lambda: run(if_false))
        return made[0].filled(results)

    yield from _lower(module.cond_op, cond)


@patch("torch._higher_order_ops.while_loop")
def loop_on_the_device(module: ModuleType) -> Edits:
    """`torch.while_loop` would read its condition in each iteration."""

    def while_loop(goes_on: Any, step: Any, carries: Sequence[Any], extras: Sequence[Any]) -> Any:
        return tuple(
            branches.while_loop(
                lambda *values: goes_on(*values, *extras),
                lambda *values: step(*values, *extras),
                carries,
            )
        )

    yield from _lower(module.while_loop_op, while_loop)


@patch("torch._higher_order_ops.scan")
def scan_on_the_device(module: ModuleType) -> Edits:
    """`scan` would be unrolled, and its program as long as its sequence."""

    def scan(combine: Any, init: Sequence[Any], xs: Sequence[Any], extras: Sequence[Any]) -> Any:
        def step(carries: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
            results = list(module.call_operator(combine, *carries, *rows, *extras))
            return results[: len(init)], results[len(init) :]

        bodies.require(len(xs) > 0)
        carries, outputs = trees.scan_on_device(step, list(init), list(xs))
        return (*carries, *outputs)

    yield from _lower(module.scan_op, scan)


@patch("torch._higher_order_ops.map")
def map_on_the_device(module: ModuleType) -> Edits:
    """`map` would be unrolled, and its program as long as its sequence."""

    def map_rows(function: Any, xs: Sequence[Any], extras: Sequence[Any]) -> Any:
        return trees.scan_on_device(lambda _, rows: (None, function(*rows, *extras)), None, xs)[1]

    yield from _lower(module.map_impl, map_rows)
