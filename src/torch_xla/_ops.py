"""Defines ops under `torch.ops.xla`."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("xla", "FRAGMENT")


def composite(schema: str, function: Callable[..., Any]) -> None:
    """An op that is made of others, whose gradients and tracing serve it."""
    _library.impl(_library.define(schema), function, "CompositeImplicitAutograd")


def copying(
    schema: str,
    function: Callable[..., torch.Tensor] = lambda tensor, *_, **__: tensor.clone(),
    gradient: Callable[..., torch.Tensor] = lambda grad, *_: grad,
) -> None:
    """An op that gives its first argument's values, and stays a node of traced graphs.

    `gradient` is given the result's gradient, and the op's other arguments.
    """

    def keep_arguments(ctx: Any, inputs: tuple[object, ...], output: torch.Tensor) -> None:
        ctx.others = inputs[1:]

    def backward(context: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradient(grad, *context.others), *[None] * len(context.others)

    name = f"xla::{_library.define(schema)}"
    torch.library.impl(name, "default", function, lib=_library)
    torch.library.register_fake(name, lambda t, *_, **__: torch.empty_like(t), lib=_library)
    torch.library.register_autograd(name, backward, setup_context=keep_arguments, lib=_library)


def _mark_sharding(*arguments: Any) -> torch.Tensor:
    from torch_xla.distributed.spmd import _marks  # Importing it takes DTensor, which is slow.

    return _marks.marked_copy(*arguments)


def define() -> None:
    """Those that exist once `torch_xla` is imported."""
    copying(
        "dynamo_mark_sharding(Tensor input, int[] device_ids, int[] mesh_shape, str axis_names, "
        "str partition_spec) -> Tensor",
        _mark_sharding,
        lambda *arguments: torch.ops.xla.dynamo_mark_sharding(*arguments),
    )
    # A buffer is donated exactly when nothing refers to it any more.
    composite("dynamo_set_buffer_donor_(Tensor(a) t, bool donates) -> Tensor(a)", lambda t, _: t)
