"""What PyTorch/XLA does to modules for the partitioner's sake."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from torch_pjrt import _C

__all__ = [
    "EinsumLinear",
    "XLAPatchedLinear",
    "apply_backward_optimization_barrier",
    "apply_xla_patch_to_nn_linear",
    "xla_patched_nn_linear_forward",
]


# The stock `linear` keeps the division of its leading axes here, so these four are only names.
class XLAPatchedLinear:
    apply = staticmethod(nn.functional.linear)


class EinsumLinear(nn.Linear):
    pass


def xla_patched_nn_linear_forward(m: nn.Linear, input: torch.Tensor) -> torch.Tensor:
    return nn.functional.linear(input, m.weight, m.bias)


def apply_xla_patch_to_nn_linear(module: nn.Module) -> nn.Module:
    return module


def apply_backward_optimization_barrier(m: nn.Module) -> None:
    """The backward pass finishes the module's own gradients before it goes on."""
    m.register_forward_pre_hook(_fence_at_inputs, with_kwargs=True)


def _fence_at_inputs(module: nn.Module, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return
    for each in tree_leaves((args, kwargs)):
        if (
            isinstance(each, torch.Tensor)
            and each.device.type == "xla"
            and each.grad_fn is not None
        ):
            each.register_hook(_fence_with_gradients_of(module))


def _fence_with_gradients_of(module: nn.Module) -> Callable[[torch.Tensor | None], None]:
    def fence(grad: torch.Tensor | None) -> None:
        gradients = (grad, *(parameter.grad for parameter in module.parameters()))
        _C.fence([each for each in gradients if each is not None and each.device.type == "xla"])

    return fence
