"""Padding to a few sizes, since an accelerator compiles a program for each that it meets."""

from collections.abc import Mapping, Sequence
from typing import Literal, TypeVar

import torch

_Batch = TypeVar("_Batch", torch.Tensor, Mapping[str, object])
# Cross entropy leaves these out.
_IGNORED_LABEL = -100


def bucket_of(length: int, sizes: Sequence[int] | None = None) -> int:
    """The smallest size that holds it. By default they are 16, 24, 32, 48, 64, 96 and so on."""
    if sizes is None:
        power = max(1 << (length - 1).bit_length(), 16)
        return power * 3 // 4 if power > 16 and length <= power * 3 // 4 else power
    if not any(size >= length for size in sizes):
        raise ValueError(f"pad_to_bucket: expected a length up to one of {sizes}, got {length}")
    return min(size for size in sizes if size >= length)


def pad_to_bucket(
    batch: _Batch,
    sizes: Sequence[int] | None = None,
    *,
    dim: int = 1,
    value: float | Mapping[str, float] = 0,
    side: Literal["left", "right"] = "right",
) -> _Batch:
    """Pads a tensor, or each in a dict that has that dimension. Call it before `.to("xla")`.

    In a dict, "labels" get -100 and masks 0, unless `value` is a dict that names them.
    """
    if side not in ("left", "right"):
        raise ValueError(f"pad_to_bucket: expected the side 'left' or 'right', got {side!r}")

    def padded(tensor: torch.Tensor, key: str) -> torch.Tensor:
        filler: float = _IGNORED_LABEL if key == "labels" else 0
        if isinstance(value, Mapping):
            filler = value.get(key, filler)
        elif key != "labels" and not key.endswith("mask"):
            filler = value
        shape = list(tensor.shape)
        shape[dim] = bucket_of(shape[dim], sizes) - shape[dim]
        padding = tensor.new_full(shape, filler)
        return torch.cat([padding, tensor] if side == "left" else [tensor, padding], dim)

    if isinstance(batch, torch.Tensor):
        return padded(batch, "")
    return {
        key: padded(each, key)
        if isinstance(each, torch.Tensor) and each.dim() > max(dim, 1 if dim < 0 else 0)
        else each
        for key, each in batch.items()
    }
