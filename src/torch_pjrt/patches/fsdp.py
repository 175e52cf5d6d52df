"""fully_shard: its default mesh, and the pace of its collectives (see csrc/distributed/fsdp.h)."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from torch_pjrt import _C
from torch_pjrt.patches.registry import Edits, Replace, patch

_PACKAGE = "torch.distributed.fsdp._fully_shard"


@patch(f"{_PACKAGE}._fsdp_init")
def shard_onto_the_groups_device(init: ModuleType) -> Edits:
    """Without a mesh, PyTorch would move the model to the CPU."""
    stock_mesh = init._init_default_mesh

    def default_mesh(mesh_dim_names: tuple[str, ...] | None = None) -> Any:
        if not dist.is_initialized() or "xla:xla" not in dist.get_backend_config():
            return stock_mesh(mesh_dim_names)
        return init.init_device_mesh("xla", (dist.get_world_size(),), mesh_dim_names=mesh_dim_names)

    yield Replace(init, "_init_default_mesh", default_mesh)


def _plain_tensors(tree: Any) -> Iterator[torch.Tensor]:
    for leaf in tree_leaves(tree):
        if is_traceable_wrapper_subclass(leaf):
            yield from _plain_tensors([getattr(leaf, x) for x in leaf.__tensor_flatten__()[0]])
        elif (
            type(leaf) is torch.Tensor and leaf.device.type == "xla" and torch._C._has_storage(leaf)
        ):
            yield leaf


def _hold_collectives_for(tree: Any) -> None:
    if tensors := list(_plain_tensors(tree)):
        _C.hold_collectives_for(tensors)


@patch(f"{_PACKAGE}._fsdp_param_group")
def gather_once_the_inputs_exist(groups: ModuleType) -> Edits:
    """Else XLA would start every gather of the forward pass at once."""
    pre_forward = groups.FSDPParamGroup.pre_forward

    def held_pre_forward(group: Any, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        if group.device.type == "xla" and not group.is_unsharded:
            _hold_collectives_for((args, kwargs))
        return pre_forward(group, module, args, kwargs)

    yield Replace(groups.FSDPParamGroup, "pre_forward", held_pre_forward)


@patch(f"{_PACKAGE}._fsdp_state")
def gather_once_the_gradient_exists(states: ModuleType) -> Edits:
    """Else XLA would start every gather of the backward pass at once."""
    pre_backward = states.FSDPState._pre_backward

    def held_pre_backward(state: Any, grad: torch.Tensor) -> Any:
        if state._device.type == "xla":
            _hold_collectives_for(grad)
        return pre_backward(state, grad)

    yield Replace(states.FSDPState, "_pre_backward", held_pre_backward)


@patch(f"{_PACKAGE}._fsdp_collectives")
def finish_each_reduction_at_once(collectives: ModuleType) -> Edits:
    """Else it would end at its first use, in the optimizer, and keep a whole gradient till then."""
    start = collectives.DefaultReduceScatter.__call__

    def reduce_scatter(comm: Any, output_tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        work = start(comm, output_tensor, *args, **kwargs)
        if output_tensor.device.type == "xla":
            _hold_collectives_for(output_tensor)
        return work

    yield Replace(collectives.DefaultReduceScatter, "__call__", reduce_scatter)


@patch(f"{_PACKAGE}._fsdp_param_group")
def drop_the_event_of_a_gather(groups: ModuleType) -> Edits:
    """After a prefetch that nothing used, torch.accelerator would be asked to wait for it."""
    gather = groups.foreach_all_gather

    def gather_without_event(*args: Any, **kwargs: Any) -> Any:
        result = gather(*args, **kwargs)
        is_ours = result is not None and result.all_gather_output.is_xla
        return result._replace(all_gather_event=None) if is_ours else result

    yield Replace(groups, "foreach_all_gather", gather_without_event)
