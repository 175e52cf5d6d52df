"""What torch.compile needs."""

import functools
import sys
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from torch_pjrt.patches.registry import Add, Edits, Put, Replace, patch


def _openxla(module: torch.fx.GraphModule, example_inputs: list[object], **_tuning: object) -> Any:
    """`mode` and `options` tune Inductor, and mean nothing to XLA."""
    from torch_pjrt.compile import compiler  # It imports Dynamo.

    return compiler.openxla(module, example_inputs)


@patch("torch._dynamo.backends.torchxla")
def take_over_openxla(_stock_backend: ModuleType) -> Edits:
    """PyTorch's own backend of that name deletes unused collectives, and hides writes to inputs."""
    backends = sys.modules["torch._dynamo.backends.registry"]._COMPILER_FNS
    for name in ("openxla", "openxla_eval"):
        yield Put(backends, name, _openxla)


@patch("torch")
def compile_with_openxla_by_default(module: ModuleType) -> Edits:
    """Inductor, the default backend, has no code generator for the device."""
    stock_call = module._TorchCompileInductorWrapper.__call__

    @functools.wraps(stock_call)
    def call(wrapper: object, graph: Any, inputs: list[object], *args: Any, **kwargs: Any) -> Any:
        values = tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
        if any(isinstance(x, torch.Tensor) and x.device.type == "xla" for x in values):
            return _openxla(graph, inputs)
        return stock_call(wrapper, graph, inputs, *args, **kwargs)

    yield Replace(module._TorchCompileInductorWrapper, "__call__", call)


@patch("torch._subclasses.fake_tensor")
def give_fake_tensors_an_index(fake: ModuleType) -> Edits:
    """Else one made on "xla" could not meet one on "xla:0". DTensor finds shapes with them too."""
    if (is_indexed := getattr(fake, "_is_indexed_device_type", None)) is None:  # Before torch 2.13.
        return
    yield Replace(fake, "_is_indexed_device_type", lambda kind: kind == "xla" or is_indexed(kind))


@patch("torch.distributed._functional_collectives")
def trace_broadcast(functional: ModuleType) -> Edits:
    """Dynamo would break the graph at `dist.broadcast`."""

    def _remapped_broadcast(
        tensor: torch.Tensor,
        src: int | None = None,
        group: dist.ProcessGroup | None = None,
        async_op: bool = False,
        group_src: int | None = None,
    ) -> None:
        if tensor.device.type != "xla":
            torch._dynamo.graph_break(msg="dist.broadcast is traced on the xla device only")
            torch._dynamo.disable(dist.broadcast)(tensor, src, group, async_op, group_src)
            return
        group = group or dist.group.WORLD
        if group_src is None:
            group_src = dist.get_process_group_ranks(group).index(src)  # type: ignore[arg-type]
        received = functional.broadcast(tensor.detach(), group_src, group)
        tensor.detach().copy_(functional.wait_tensor(received))

    if dist.broadcast not in functional.traceable_collective_remaps:
        yield Put(functional.traceable_collective_remaps, dist.broadcast, _remapped_broadcast)
        yield Add(functional, _remapped_broadcast.__name__, _remapped_broadcast)
