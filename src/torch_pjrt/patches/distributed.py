"""Process groups, device meshes, DTensor and its checkpoints."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from torch_pjrt import device_module
from torch_pjrt._import_hook import after_import


def apply() -> None:
    _keep_a_default_backend()
    _skip_the_branch_for_spmd(DeviceMesh.__init__)
    _let_a_mesh_make_the_default_group()
    after_import("torch.distributed.tensor._api", _distribute_as_on_other_devices)
    after_import("torch.distributed.tensor", _shard_attention)
    after_import("torch.distributed.checkpoint.state_dict_saver", _save_asynchronously_over_gloo)


def _keep_a_default_backend() -> None:
    """Once any backend is registered, torch 2.13 leaves "cpu:gloo,..." without its default."""
    make_group = dist.distributed_c10d._new_process_group_helper

    @functools.wraps(make_group)
    def make_group_with_default(*args: Any, **kwargs: Any) -> Any:
        group, store = make_group(*args, **kwargs)
        if isinstance(group, dist.ProcessGroup) and group.name() == "undefined":
            names = {group._get_backend(device).name() for device in group._device_types}
            kinds = group.BackendType
            group._set_default_backend(kinds.GLOO if "gloo" in names else kinds.CUSTOM)
        return group, store

    dist.distributed_c10d._new_process_group_helper = make_group_with_default


def _skip_the_branch_for_spmd(function: Callable[..., object]) -> None:
    """The function compares a mesh's device with "xla", to leave the work to PyTorch/XLA's SPMD.

    Changing that constant, and not the function's name, also reaches whoever has imported it.
    """
    function = inspect.unwrap(function)
    code = function.__code__
    constants = tuple("xla, with SPMD" if each == "xla" else each for each in code.co_consts)
    function.__code__ = code.replace(co_consts=constants)


def _distribute_as_on_other_devices(api: ModuleType) -> None:
    _skip_the_branch_for_spmd(api.distribute_tensor)
    _skip_the_branch_for_spmd(api.distribute_module)


def _shard_attention(tensor: ModuleType) -> None:
    """DTensor has rules for CUDA's attention ops only. This one splits the batch or the heads."""
    from torch.distributed.tensor._op_schema import RuntimeSchemaInfo
    from torch.distributed.tensor.experimental import register_sharding

    def rule(results: int, *args: Any, attn_mask: Any = None, **_: object) -> list[Any]:
        operands = [arg for arg in args if hasattr(arg, "placements")]
        heads = {operand.shape[1] for operand in operands}
        keeps_groups_whole = len(heads) == 1 or min(heads) % operands[0].mesh.size() == 0
        choices = []
        for axis in (None, 0, 1) if keeps_groups_whole else (None, 0):
            placement = tensor.Replicate() if axis is None else tensor.Shard(axis)
            inputs = [placement] * len(operands)
            if attn_mask is not None:
                is_split = axis is not None and attn_mask.ndim == 4 and attn_mask.shape[axis] > 1
                inputs.append(placement if is_split else tensor.Replicate())
                if set(attn_mask.placements) != {inputs[-1]}:  # DTensor moves no keyword argument.
                    continue
            choices.append(([placement] * results, inputs))
        if not choices:
            raise NotImplementedError(
                "scaled_dot_product_attention: expected a mask that is replicated, or sharded by "
                f"batch or by head on the whole mesh, got {attn_mask.placements}"
            )
        return choices

    forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    propagator = tensor.DTensor._op_dispatcher.sharding_propagator
    keyed_by_mask = RuntimeSchemaInfo(static_kwargkey=["attn_mask"], needs_pytree=True)
    for op in (forward, backward):
        register_sharding(op)(functools.partial(rule, len(op._schema.returns)))
        # Else the choice would be cached without regard to the mask.
        propagator.register_op_strategy(op, propagator.op_strategy_funcs[op], keyed_by_mask)


def _let_a_mesh_make_the_default_group() -> None:
    """PyTorch would choose Gloo, and then the device whose index is the local rank."""
    set_up = DeviceMesh._setup_world_group_and_device

    def set_up_world_group_and_device(mesh: DeviceMesh) -> Any:
        if mesh.device_type == "xla":
            if not dist.is_initialized():
                dist.init_process_group("xla", init_method="xla://")
            if not device_module.is_initialized():
                torch.empty(0, device="xla")
        return set_up(mesh)

    DeviceMesh._setup_world_group_and_device = set_up_world_group_and_device  # type: ignore[method-assign]


def _save_asynchronously_over_gloo(saver: ModuleType) -> None:
    """Its thread's collectives would fall between those of training, differently on each rank."""
    stock_save = saver.async_save

    @functools.cache
    def twin_of(group: dist.ProcessGroup) -> Any:
        members, is_part = dist.get_process_group_ranks(group), group.size() < dist.get_world_size()
        return dist.new_group(members, backend="gloo", use_local_synchronization=is_part)

    @functools.wraps(stock_save)
    def async_save(*args: Any, process_group: Any = None, **kwargs: Any) -> Any:
        is_collective = dist.is_initialized() and not kwargs.get("no_dist")
        if is_collective and "cpu:xla" in dist.get_backend_config(process_group):
            process_group = twin_of(process_group or dist.group.WORLD)
        return stock_save(*args, process_group=process_group, **kwargs)

    vars(saver)["async_save"] = async_save
