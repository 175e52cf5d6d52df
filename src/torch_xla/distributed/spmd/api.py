"""DTensor's two entry points. They mark in SPMD mode, and are DTensor's own outside it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DeviceMesh, Placement

from torch_pjrt.spmd import mode
from torch_xla.distributed.spmd._marks import mark_sharding
from torch_xla.distributed.spmd._mesh import Mesh
from torch_xla.distributed.spmd.xla_sharded_tensor import partition_spec_of

__all__ = ["auto_policy", "xla_distribute_module", "xla_distribute_tensor"]

convert_to_xla_partition_spec = partition_spec_of


def auto_policy(mod_name: str, mod: nn.Module, mesh: DeviceMesh) -> None:
    mode.turn_on(auto=True)


def convert_to_xla_mesh(dt_mesh: DeviceMesh) -> Mesh:
    return Mesh(dt_mesh.mesh.flatten().tolist(), dt_mesh.mesh.shape, dt_mesh.mesh_dim_names)


def xla_distribute_tensor(
    tensor: torch.Tensor,
    device_mesh: Any = None,
    placements: Sequence[Placement] | None = None,
    **options: Any,
) -> torch.Tensor:
    if not mode.is_on():
        return dtensor.distribute_tensor(tensor, device_mesh, placements, **options)
    mesh = convert_to_xla_mesh(device_mesh)
    if placements is not None and len(placements) != len(mesh.mesh_shape):
        raise ValueError(
            f"distribute_tensor: expected {len(mesh.mesh_shape)} placements, got {placements}"
        )
    if tensor.device.type != "xla":
        tensor = tensor.detach().to("xla").requires_grad_(tensor.requires_grad)
    return mark_sharding(tensor, mesh, partition_spec_of(tensor, placements or ()))


def xla_distribute_module(
    module: nn.Module,
    device_mesh: Any = None,
    partition_fn: Callable[[str, nn.Module, DeviceMesh], None] | None = None,
    input_fn: Callable[..., Any] | None = None,
    output_fn: Callable[..., Any] | None = None,
) -> nn.Module:
    if not mode.is_on() and partition_fn is not auto_policy:
        return dtensor.distribute_module(module, device_mesh, partition_fn, input_fn, output_fn)
    module.to("xla")
    if partition_fn is not None:
        for name, part in module.named_modules():
            partition_fn(name, part, device_mesh)
    if input_fn is not None:
        module.register_forward_pre_hook(lambda m, given: _call(input_fn, m, given, device_mesh))
    if output_fn is not None:
        module.register_forward_hook(lambda m, _, made: _call(output_fn, m, made, device_mesh))
    return module


def _call(hook: Callable[..., Any], module: nn.Module, values: Any, mesh: DeviceMesh) -> Any:
    """PyTorch/XLA's hooks are not given the module, and DTensor's are."""
    takes_module = len(inspect.signature(hook).parameters) > 2
    return hook(module, values, mesh) if takes_module else hook(values, mesh)
