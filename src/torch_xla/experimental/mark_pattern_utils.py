"""Marks a part of a model, which an export then holds as one `stablehlo.composite`."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_xla.experimental import xla_marker


def _new_id() -> str:
    return uuid.uuid4().hex


# What torch.compiler.assume_constant_result does, without importing Dynamo.
for _function in (_new_id, xla_marker.serialize_composite_attr):
    _function._dynamo_marked_constant = True  # type: ignore[union-attr]


class StableHLOCompositeBuilder:
    def __init__(self, name: str, attr: Mapping[str, object] | None = None) -> None:
        self.name, self.attr, self.id = name, attr, _new_id()
        self._attributes = xla_marker.serialize_composite_attr(attr)
        self._marked: list[bool] = []

    def mark_inputs(self, *tensors: torch.Tensor) -> Any:
        return self._mark(tensors, is_input=True)

    def mark_outputs(self, *tensors: torch.Tensor) -> Any:
        return self._mark(tensors, is_input=False)

    def _mark(self, tensors: Sequence[torch.Tensor], is_input: bool) -> Any:
        if not all(isinstance(each, torch.Tensor) for each in tensors):
            raise ValueError(f"{self.name}: expected tensors, got {[type(t) for t in tensors]}")
        if is_input in self._marked:
            raise RuntimeError(f"{self.name}: mark the inputs in one call, and the outputs in one")
        self._marked.append(is_input)
        attributes = None if is_input else self._attributes
        marked = tuple(
            torch.ops.xla.mark_tensor(tensor, self.name, position, self.id, is_input, attributes)
            for position, tensor in enumerate(tensors)
        )
        return marked[0] if len(marked) == 1 else marked
