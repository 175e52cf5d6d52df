"""Gradients over several micro-batches. Their stages are compiled once, so it is a plain loop."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def gradient_accumulation(
    train_step: Callable[..., Any],
    iterable_tensors: Sequence[torch.Tensor],
    model: torch.nn.Module,
    *carried_tensors: torch.Tensor,
) -> Any:
    """Adds the mean loss's gradient to each `.grad`, and returns that loss.

    `train_step(*rows, *carried)` returns the loss, or else it and the next carried tensors.
    """
    lengths = [len(each) if each.dim() else 0 for each in iterable_tensors]
    if len(set(lengths)) != 1 or 0 in lengths:
        raise ValueError(
            f"gradient_accumulation: expected tensors of one positive length, got {lengths}"
        )
    shares = []
    for rows in zip(*iterable_tensors, strict=True):
        results = train_step(*rows, *carried_tensors)
        loss, *carried = results if isinstance(results, tuple | list) else (results,)
        share = loss / lengths[0]
        share.backward()
        shares.append(share.detach())
        carried_tensors = tuple(each.detach() for each in carried)
    mean = torch.stack(shares).sum(0)
    return (mean, *carried_tensors) if carried_tensors else mean
