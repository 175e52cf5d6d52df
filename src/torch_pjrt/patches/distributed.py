"""Process groups, device meshes, DTensor and its checkpoints."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from torch_pjrt import _C, device_module
from torch_pjrt.distributed import batch_norm
from torch_pjrt.patches.registry import Edits, Put, Replace, patch
from torch_pjrt.spmd import mode


@patch("torch.distributed.distributed_c10d")
def keep_a_default_backend(c10d: ModuleType) -> Edits:
    """Once any backend is registered, torch 2.13 leaves "cpu:gloo,..." without its default."""
    make_group = c10d._new_process_group_helper

    @functools.wraps(make_group)
    def make_group_with_default(*args: Any, **kwargs: Any) -> Any:
        group, store = make_group(*args, **kwargs)
        if isinstance(group, dist.ProcessGroup) and group.name() == "undefined":
            names = {group._get_backend(device).name() for device in group._device_types}
            kinds = group.BackendType
            group._set_default_backend(kinds.GLOO if "gloo" in names else kinds.CUSTOM)
        return group, store

    yield Replace(c10d, "_new_process_group_helper", make_group_with_default)


class _PastTheBranchForSpmd(str):
    """A mesh's device type. PyTorch's first comparison of it with "xla" would leave the work to
    PyTorch/XLA's SPMD, so that one comparison fails."""

    is_past = False
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        is_equal = super().__eq__(other) is True
        if is_equal and not self.is_past:
            self.is_past = True
            return False
        return is_equal

    def __ne__(self, other: object) -> bool:
        return not self == other


@contextlib.contextmanager
def _past_the_branch_for_spmd(mesh: Any) -> Iterator[str]:
    try:
        yield _PastTheBranchForSpmd("xla")
    finally:
        mesh._device_type = "xla"


@patch("torch.distributed.device_mesh")
def give_meshes_their_groups(module: ModuleType) -> Edits:
    """PyTorch makes no process groups or coordinates for a mesh on xla, which suits SPMD alone."""
    stock_init = module.DeviceMesh.__init__

    @functools.wraps(stock_init)
    def init(mesh: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        if device_type != "xla" or mode.is_on():
            stock_init(mesh, device_type, *args, **kwargs)
            return
        with _past_the_branch_for_spmd(mesh) as name:
            stock_init(mesh, name, *args, **kwargs)

    yield Replace(module.DeviceMesh, "__init__", init)


@patch("torch.distributed.tensor._api")
def distribute_as_on_other_devices(api: ModuleType) -> Edits:
    """PyTorch would hand a mesh on xla to PyTorch/XLA's SPMD, even outside that mode."""

    def wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def distribute(*args: Any, **kwargs: Any) -> Any:
            mesh = args[1] if len(args) > 1 else kwargs.get("device_mesh")
            mesh = mesh or api._mesh_resources.get_current_mesh()
            if mesh.device_type != "xla" or mode.is_on():
                return stock(*args, **kwargs)
            with _past_the_branch_for_spmd(mesh) as mesh._device_type:
                return stock(*args, **kwargs)

        return distribute

    for name in ("distribute_tensor", "distribute_module"):
        yield Replace(api, name, wrap(getattr(api, name)))


@patch("torch.distributed.tensor")
def shard_attention(tensor: ModuleType) -> Edits:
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
        yield Put(propagator.op_strategy_funcs, op, propagator.op_strategy_funcs.pop(op))
        # Else the choice would be cached without regard to the mask.
        yield Put(propagator.op_to_schema_info, op, keyed_by_mask)


@patch("torch.distributed.device_mesh")
def let_a_mesh_make_the_default_group(module: ModuleType) -> Edits:
    """PyTorch would choose Gloo, and then the device whose index is the local rank."""
    set_up = module.DeviceMesh._setup_world_group_and_device

    def set_up_world_group_and_device(mesh: Any) -> Any:
        if mesh.device_type == "xla":
            if not dist.is_initialized():
                dist.init_process_group("xla", init_method="xla://")
            if not device_module.is_initialized():
                torch.empty(0, device="xla")
        return set_up(mesh)

    yield Replace(module.DeviceMesh, "_setup_world_group_and_device", set_up_world_group_and_device)


@patch("torch.distributed.checkpoint.state_dict_saver")
def save_asynchronously_over_gloo(saver: ModuleType) -> Edits:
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

    yield Replace(saver, "async_save", async_save)


@patch("torch.nn.modules.batchnorm")
def synchronize_batch_norm(module: ModuleType) -> Edits:
    """`SyncBatchNorm` refuses devices that it does not know, and would read the device."""
    stock_forward = module.SyncBatchNorm.forward

    @functools.wraps(stock_forward)
    def forward(norm: Any, input: torch.Tensor) -> Any:
        if not (input.device.type == "xla" and norm.training and dist.is_initialized()):
            return stock_forward(norm, input)
        norm._check_input_dim(input)
        norm._check_non_zero_input_channels(input)
        return batch_norm.train(norm, input)

    yield Replace(module.SyncBatchNorm, "forward", forward)


@patch("torch.distributed")
def take_an_xla_device_id(module: ModuleType) -> Edits:
    """PyTorch takes only a device of its own accelerator. An xla group has its device anyway."""
    stock_init = module.init_process_group

    @functools.wraps(stock_init)
    def init_process_group(backend: Any = None, *args: Any, **kwargs: Any) -> None:
        device = kwargs.get("device_id")
        if isinstance(device, torch.device) and device.type == "xla":
            device_module.set_device(kwargs.pop("device_id"))
            backend = backend or "xla"
        stock_init(backend, *args, **kwargs)

    for owner in (module, module.distributed_c10d):
        yield Replace(owner, "init_process_group", init_process_group)


@patch("torch.nn.parallel.distributed")
def let_ddp_order_its_buckets(module: ModuleType) -> Edits:
    """In its second step DDP reads the first rank's order, which `full_graph=True` would refuse."""
    rebuild = module.dist.Reducer._rebuild_buckets

    def rebuild_buckets(reducer: Any) -> Any:
        _C.set_may_cut_anywhere(True)
        try:
            return rebuild(reducer)
        finally:
            _C.set_may_cut_anywhere(False)

    yield Replace(module.dist.Reducer, "_rebuild_buckets", rebuild_buckets)
