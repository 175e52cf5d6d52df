"""XLA's array ops that PyTorch has no single op for."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_flatten, tree_leaves

from torch_pjrt.loops import bodies, branches
from torch_xla.experimental import fori_loop

Sizes = Sequence[int]
Combine = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def divide(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    is_exact = a.is_floating_point() or a.is_complex()
    return a.div(b, rounding_mode=None if is_exact else "trunc")


def broadcast_in_dim(x: torch.Tensor, sizes: Sizes, dimensions: Sizes) -> torch.Tensor:
    padded = x.reshape(*x.shape, *[1] * (len(sizes) - x.dim()))
    return padded.movedim(tuple(range(x.dim())), tuple(dimensions)).expand(tuple(sizes))


def window(x: torch.Tensor, starts: Sequence[torch.Tensor], sizes: Sizes) -> tuple[Any, ...]:
    """Indices of a box, which is moved to lie within the array."""
    axes = zip(starts, sizes, x.shape, strict=True)
    ranges = [
        start.long().clamp(0, whole - size) + torch.arange(size) for start, size, whole in axes
    ]
    return torch.meshgrid(ranges, indexing="ij")


def pad(x: torch.Tensor, value: torch.Tensor, config: Sequence[Sizes]) -> torch.Tensor:
    """`config` has the padding before, after and between the elements of each axis."""
    for axis, (low, high, between) in enumerate(config):
        span = max(0, (x.size(axis) - 1) * (between + 1) + 1)
        place = torch.arange(-low, span + high)
        is_own = (place >= 0) & (place < span) & (place % (between + 1) == 0)
        taken = x.index_select(axis, (place // (between + 1)).clamp(0, x.size(axis) - 1))
        x = taken.where(is_own.view(-1, *[1] * (x.dim() - 1 - axis)), value)
    return x


def reduce(x: torch.Tensor, init: torch.Tensor, combine: Combine, axes: Sizes) -> torch.Tensor:
    """Combines halves, which XLA's contract allows: `combine` is associative."""
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    count = math.prod(x.size(axis) for axis in axes)
    rows = x.movedim(tuple(axes), tuple(range(len(axes)))).reshape(count, *kept)
    rows = torch.cat([init.expand(1, *kept), rows])
    while (half := len(rows) // 2) > 0:
        pairs = combine(rows[: 2 * half : 2], rows[1 : 2 * half : 2])
        rows = torch.cat([pairs, rows[2 * half :]])
    return rows[0]


def padding_of(kind: str, sizes: Sizes, windows: Sizes, strides: Sizes) -> list[tuple[int, int]]:
    if kind not in ("same", "valid"):
        raise ValueError(f"expected a padding of 'same' or 'valid', got {kind!r}")
    axes = zip(sizes, windows, strides, strict=True)
    totals = [max(0, (size - 1) // stride * stride + width - size) for size, width, stride in axes]
    return [(total // 2, total - total // 2) if kind == "same" else (0, 0) for total in totals]


def reduce_window(
    x: torch.Tensor, init: torch.Tensor, combine: Combine, sizes: Sizes, strides: Sizes, kind: str
) -> torch.Tensor:
    rank = x.dim()
    x = pad(x, init, [(*sides, 0) for sides in padding_of(kind, x.shape, sizes, strides)])
    for axis in range(rank):
        x = x.unfold(axis, sizes[axis], strides[axis])
    return reduce(x, init, combine, range(rank, 2 * rank))


def convolve(
    x: torch.Tensor, kernel: torch.Tensor, strides: Sizes, padding: Sequence[Sizes], groups: int
) -> torch.Tensor:
    padded = functional.pad(x, [side for sides in reversed(padding) for side in sides])
    rank = len(strides)
    return torch.convolution(
        padded, kernel, None, strides, [0] * rank, [1] * rank, False, [0] * rank, groups
    )


def conditional(
    predicate: torch.Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any], like: Any
) -> Any:
    try:
        leaves = branches.cond(
            predicate, lambda: tree_leaves(if_true()), lambda: tree_leaves(if_false())
        )
    except bodies.NotCapturableError:
        return if_true() if predicate else if_false()
    return tree_flatten(like)[1].unflatten(leaves)


def while_loop(state: Any, goes_on: Callable[[Any], Any], step: Callable[[Any], Any]) -> Any:
    leaves, structure = tree_flatten(state)
    if leaves[0].is_meta:
        return state
    return structure.unflatten(
        fori_loop.while_loop(
            lambda *values: goes_on(structure.unflatten(values)),
            lambda *values: tree_leaves(step(structure.unflatten(values))),
            leaves,
        )
    )
