import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from torch_xla.distributed.spmd._modules import XLAPatchedLinear as XLAPatchedLinear


def checkpoint_module(module: nn.Module) -> nn.Module:
    """Makes the module run its whole forward again in the backward pass, and returns it."""
    module.forward = functools.partial(
        checkpoint, module.forward, use_reentrant=False, early_stop=False
    )
    return module


def apply_xla_patch_to_nn_linear(
    module: nn.Module, patched_function: Callable[..., Any] | None = None
) -> nn.Module:
    """Each `nn.Linear` calls `patched_function(linear, input)`. The stock one needs no patch."""
    for part in module.modules():
        if patched_function is not None and isinstance(part, nn.Linear):
            part.forward = functools.partial(patched_function, part)  # type: ignore[method-assign]
    return module
