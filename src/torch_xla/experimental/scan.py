"""A loop over the first axis of some tensors, whose program does not grow with their length."""

from collections.abc import Callable
from typing import Any

import torch

from torch_pjrt.loops import bodies, trees


@bodies.outside_dynamo
def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    partition_fn: object = None,
    is_fn_pure: bool = False,
) -> tuple[Any, Any]:
    """Calls `fn(carry, x) -> (carry, y)` for each row, and gives the last carry and the `y`s.

    The last two arguments have no effect: the backward pass always computes `fn` again.
    """
    if not callable(fn):
        raise ValueError(f"scan: expected a function, got {type(fn).__name__}")
    leaves = trees.Tree(xs).leaves
    lengths = [len(x) if isinstance(x, torch.Tensor) and x.dim() else 0 for x in leaves]
    if not lengths or min(lengths) == 0 or min(lengths) != max(lengths):
        raise ValueError(f"scan: expected tensors of one positive length as xs, got {lengths}")
    try:
        return trees.scan_on_device(fn, init, xs)
    except bodies.NotCapturableError:
        bodies.count_fallback()
    return trees.scan_in_python(fn, init, xs)
