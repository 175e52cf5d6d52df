"""kernels and torchmetrics."""

import functools
import sys
from types import ModuleType
from typing import Any

import torch

from torch_pjrt.patches.registry import Edits, Replace, patch


@patch("kernels")
def run_pretrained_models_without_hub_kernels(package: ModuleType) -> Edits:
    """A pretrained model's `train()` and `eval()` ask for kernels, and "xla" would be refused.

    With none on the hub for it, each layer gets its own `forward`.
    """
    module = sys.modules[package.kernelize.__module__]
    validate = module._validate_device_type

    @functools.wraps(validate)
    def validate_or_accept(device_type: str, *args: Any, **kwargs: Any) -> None:
        if device_type != "xla":
            validate(device_type, *args, **kwargs)

    yield Replace(module, "_validate_device_type", validate_or_accept)


@patch("torchmetrics.utilities.data")
def count_classes_in_linear_memory(module: ModuleType) -> Edits:
    """With `torch_xla` importable, it compares every sample with every bin, on any device."""
    count = module._bincount

    @functools.wraps(count)
    def bincount(x: torch.Tensor, minlength: int | None = None, *args: Any, **kwargs: Any) -> Any:
        if x.device.type != "xla" or not minlength:
            return count(x, minlength, *args, **kwargs)
        # torch.bincount would read the largest value, and so end the program.
        has_bin = (x >= 0) & (x < minlength)
        bins = x.new_zeros(minlength, dtype=torch.int64)
        return bins.index_add_(0, x.long().where(has_bin, 0), has_bin.long())

    yield Replace(module, "_XLA_AVAILABLE", False)
    yield Replace(module, "_bincount", bincount)
