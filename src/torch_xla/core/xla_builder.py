"""XLA's builder, as custom ops use it. What is built runs as PyTorch's ops on the device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves

from torch_pjrt import _C
from torch_xla.core._builder_op import Op, create_computation, mkparam
from torch_xla.core._expressions import Builder, Computation, Shape, Type
from torch_xla.core._jax import call_jax

__all__ = [
    "Op",
    "Shape",
    "Type",
    "call_jax",
    "create_builder",
    "create_computation",
    "get_computation_hlo",
    "mkparam",
    "mkshape",
    "tensor_shape",
    "xla_computation_as_func",
]

create_builder = Builder
mkshape = Shape.create


def tensor_shape(tensor: torch.Tensor | Sequence[torch.Tensor], device: object = "") -> Any:
    return Shape.of(tensor) if torch.is_tensor(tensor) else [Shape.of(each) for each in tensor]


def xla_computation_as_func(
    computation: Computation, name: str | None = None
) -> Callable[[Sequence[torch.Tensor]], Any]:
    """It takes a list of tensors, and gives one tensor or a list. It has no gradient."""

    @torch.no_grad()
    def call(tensors: Sequence[torch.Tensor]) -> Any:
        results = [leaf.clone() for leaf in tree_leaves(computation(*tensors))]
        return results[0] if len(results) == 1 else results

    return call


def get_computation_hlo(computation: Computation) -> str:
    """As StableHLO."""
    leaves, structure = tree_flatten(computation.examples_of_parameters())
    examples = [torch.empty_like(leaf, device="cpu") for leaf in leaves]
    return _C.export_function(
        examples, lambda given: tree_leaves(computation(*structure.unflatten(given)))
    ).stablehlo
