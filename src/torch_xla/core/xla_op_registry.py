"""Ops on tensors, from functions of `xla_builder.Op`s."""

import pickle
from collections.abc import Callable
from typing import Any

import torch

from torch_xla.core import xla_builder


class Op:
    """`opfn` is given an Op for each tensor, and the call's keywords."""

    def __init__(self, name: str, opfn: Callable[..., xla_builder.Op]) -> None:
        self._name, self._build = name, opfn
        self._built: dict[bytes, Callable[..., Any]] = {}

    def __call__(self, *args: torch.Tensor, **kwargs: Any) -> Any:
        shapes = xla_builder.tensor_shape(args)
        key = pickle.dumps(([each.shape for each in shapes], kwargs))
        if key not in self._built:
            computation = xla_builder.create_computation(self._name, self._build, shapes, **kwargs)
            self._built[key] = xla_builder.xla_computation_as_func(computation)
        return self._built[key](args)


register = Op
