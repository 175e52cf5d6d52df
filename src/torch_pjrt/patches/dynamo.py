"""What torch.compile needs."""

import sys
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from torch_pjrt._import_hook import after_import


def apply() -> None:
    after_import("torch._dynamo.backends.torchxla", _take_over_openxla)
    after_import("torch.distributed._functional_collectives", _let_dynamo_trace_broadcast)
    after_import("torch._subclasses.fake_tensor", _give_fake_tensors_an_index)


def _give_fake_tensors_an_index(fake: ModuleType) -> None:
    """Else one made on "xla" could not meet one on "xla:0". DTensor finds shapes with them too."""
    is_indexed = fake._is_indexed_device_type
    vars(fake)["_is_indexed_device_type"] = lambda kind: kind == "xla" or is_indexed(kind)


def _take_over_openxla(_stock_backend: ModuleType) -> None:
    """PyTorch's own backend of that name deletes unused collectives, and hides writes to inputs."""

    def openxla(module: torch.fx.GraphModule, example_inputs: list[object]) -> Any:
        from torch_pjrt import compiler  # Dynamo is still being imported.

        return compiler.openxla(module, example_inputs)

    registry = sys.modules["torch._dynamo.backends.registry"]
    registry._COMPILER_FNS.update(openxla=openxla, openxla_eval=openxla)


def _let_dynamo_trace_broadcast(functional: ModuleType) -> None:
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

    functional.traceable_collective_remaps.setdefault(dist.broadcast, _remapped_broadcast)
    vars(functional).setdefault(_remapped_broadcast.__name__, _remapped_broadcast)
