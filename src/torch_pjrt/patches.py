"""Every change made to PyTorch itself, where it offers no hook.

None affects another device. tests/test_patches.py tells when PyTorch has closed a gap itself.
"""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from torch_pjrt import _C, device_module
from torch_pjrt._import_hook import after_import

_PLAIN_PARAMETERS = {(torch.nn.Parameter, True, torch.float32)}


def apply() -> None:
    _let_manual_seed_reach_the_device()
    _default_to_foreach()
    _allow_fused_optimizers()
    _allow_capturable_optimizers()
    _fuse_adam()
    _refuse_byteswap()
    _keep_a_default_backend()
    after_import("torch.utils.checkpoint", _fence_recomputation)
    after_import("torch._dynamo.backends.torchxla", _take_over_openxla)
    after_import("torch.distributed._functional_collectives", _let_dynamo_trace_broadcast)


def _let_manual_seed_reach_the_device() -> None:
    seed_others = torch.random._seed_custom_device

    def seed_custom_device(seed: int) -> None:
        device_module.manual_seed(seed)
        seed_others(seed)

    torch.random._seed_custom_device = seed_custom_device


def _add_to_devices(function: str, *importers: str) -> None:
    others = getattr(torch.utils._foreach_utils, function)

    def supported_devices() -> list[str]:
        return [*others(), "xla"]

    for module in importers:
        setattr(importlib.import_module(module), function, supported_devices)


def _default_to_foreach() -> None:
    importers = ("torch.utils._foreach_utils", "torch.optim.optimizer", "torch.optim.swa_utils")
    _add_to_devices("_get_foreach_kernels_supported_devices", *importers)


def _allow_fused_optimizers() -> None:
    _add_to_devices("_get_fused_kernels_supported_devices", "torch.optim.optimizer")


def _allow_capturable_optimizers() -> None:
    """Their step counts then live on the device. Only the foreach forms refuse it."""
    supported = importlib.import_module("torch.optim.optimizer")._get_capturable_supported_devices
    name = supported.__name__
    for module in [each for key, each in sys.modules.items() if key.startswith("torch.optim.")]:
        if hasattr(module, name):
            setattr(module, name, lambda supports_xla=True: supported(True))


def _fuse_adam() -> None:
    """The foreach form records nine ops for each parameter, and reads each step count twice."""
    adam = importlib.import_module("torch.optim.adam")
    foreach = adam._multi_tensor_adam

    @functools.wraps(foreach)
    def multi_tensor_adam(*lists: list[Any], **options: Any) -> None:
        parameters, steps = lists[0], lists[-1]
        if (
            torch.compiler.is_compiling()
            or options["differentiable"]
            or options["capturable"]
            or any(type(options[name]) is not float for name in ("lr", "beta1", "beta2"))
            or {(type(p), p.is_xla, p.dtype) for p in parameters} != _PLAIN_PARAMETERS
        ):
            foreach(*lists, **options)
            return
        torch._foreach_add_(steps, torch.ones((), device="cpu"), alpha=1.0)
        fused = torch._fused_adamw_ if options["decoupled_weight_decay"] else torch._fused_adam_
        names = ("lr", "beta1", "beta2", "weight_decay", "eps", "amsgrad", "maximize")
        fused(*lists, **{name: options[name] for name in names})

    vars(adam)["_multi_tensor_adam"] = multi_tensor_adam


def _fence_recomputation(checkpoint: ModuleType) -> None:
    """Else XLA merges the recomputation with the first run, and keeps all that made."""

    def fence(arguments: Any) -> Any:
        leaves = torch.utils._pytree.tree_leaves(arguments)
        if tensors := [x for x in leaves if type(x) is torch.Tensor and x.device.type == "xla"]:
            _C.fence([x for x in tensors if torch._C._has_storage(x)])
        return arguments

    detach, start_frame = checkpoint.detach_variable, checkpoint._CheckpointFrame.__init__

    def start_fenced_frame(frame: Any, recompute: Any, *args: Any, **kwargs: Any) -> None:
        start_frame(frame, lambda *inputs: recompute(*fence(inputs)), *args, **kwargs)

    vars(checkpoint)["detach_variable"] = lambda inputs: detach(fence(inputs))
    checkpoint._CheckpointFrame.__init__ = start_fenced_frame


def _refuse_byteswap() -> None:
    """It would write through the storage's address, which is not real."""
    swap = torch.UntypedStorage._byteswap

    def byteswap(storage: torch.UntypedStorage, size: int) -> None:
        if storage.device.type == "xla":
            raise RuntimeError("byteswap: expected a storage in host memory, got one on xla")
        swap(storage, size)

    torch.UntypedStorage._byteswap = byteswap  # type: ignore[assignment, method-assign]


def _keep_a_default_backend() -> None:
    """Once any backend is registered, a group of "cpu:gloo,..." is left without its default."""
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
