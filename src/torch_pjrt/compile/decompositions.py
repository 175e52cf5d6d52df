"""Finds PyTorch's decomposition of an op that has no lowering. Each runs once for a signature."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload

aten = torch.ops.aten


def _grid_sampler_backward(grad: torch.Tensor, *saved: Any) -> tuple[torch.Tensor, ...]:
    inputs = [tensor.detach().requires_grad_() for tensor in saved[:2]]
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        sampled = decomposition_table[aten.grid_sampler_2d.default](*inputs, *saved[2:5])
        return torch.autograd.grad(sampled, inputs, grad, materialize_grads=True)


@functools.cache
def _table() -> dict[Any, Callable[..., Any]]:
    return decomposition_table | {aten.grid_sampler_2d_backward.default: _grid_sampler_backward}


def _inputs(op: OpOverload) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in op._schema.arguments if not each.is_out]


@functools.cache
def _find(name: str, overload: str) -> tuple[OpOverload, Callable[..., Any]] | None:
    """The in-place and out= forms use the decomposition of the functional one."""
    namespace, _, name = name.partition("::")
    if namespace != "aten":
        return None
    op = getattr(getattr(aten, name), overload or "default")
    packet = getattr(aten, name.removesuffix("_"), op.overloadpacket)
    forms = [getattr(packet, each) for each in packet.overloads()]
    for form in (*(each for each in forms if not each._schema.is_mutable), op):
        if form in _table() and _inputs(form) == _inputs(op):
            return form, _table()[form]
    return None


def exists(name: str, overload: str) -> bool:
    return _find(name, overload) is not None


def run(name: str, overload: str, values: dict[str, Any]) -> tuple[Any, ...] | None:
    form, decompose = _find(name, overload)  # type: ignore[misc]
    # Each call gives the template random keys from its own generator.
    inputs = [e for e in form._schema.arguments if not e.is_out and e.name != "generator"]
    try:
        with torch._C.DisableTorchFunction():
            result = decompose(
                *(values[each.name] for each in inputs if not each.kwarg_only),
                **{each.name: values[each.name] for each in inputs if each.kwarg_only},
            )
    except Exception:  # It does not cover these arguments, or needs their values.
        return None
    if result is NotImplemented:
        return None
    return tuple(result) if isinstance(result, tuple | list) else (result,)
