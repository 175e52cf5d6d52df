"""Activation checkpointing: PyTorch's own, which works on this device."""

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint


def checkpoint(
    function: Callable[..., Any], *args: object, use_reentrant: bool = True, **kwargs: bool
) -> Any:
    if not use_reentrant:
        raise ValueError("checkpoint: for use_reentrant=False, call torch.utils.checkpoint's")
    if unknown := sorted(set(kwargs) - {"preserve_rng_state"}):
        raise ValueError(f"checkpoint: expected no keyword but preserve_rng_state, got {unknown}")
    preserve = kwargs.get("preserve_rng_state", True)
    return torch.utils.checkpoint.checkpoint(
        function, *args, use_reentrant=True, preserve_rng_state=preserve
    )
