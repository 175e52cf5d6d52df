"""The fast forms of torch.optim, which PyTorch keeps for a fixed list of devices."""

import functools
import sys
from collections.abc import Callable
from itertools import compress
from types import ModuleType
from typing import Any

import torch
from torch.optim.optimizer import Optimizer

from torch_pjrt import _C
from torch_pjrt.patches.registry import Edits, Replace, patch


def _add_to_devices(module: ModuleType, function: str) -> Replace:
    others = getattr(module, function)

    def supported_devices() -> list[str]:
        return [*others(), "xla"]

    return Replace(module, function, supported_devices)


def _optimizer_modules() -> list[ModuleType]:
    return [each for name, each in list(sys.modules.items()) if name.startswith("torch.optim.")]


@patch("torch.optim.optimizer", "torch.utils._foreach_utils")
def default_to_foreach(module: ModuleType) -> Edits:
    """Only in that form do the scalars of all parameters share their run-time inputs."""
    yield _add_to_devices(module, "_get_foreach_kernels_supported_devices")


@patch("torch.optim.optimizer")
def allow_fused_optimizers(module: ModuleType) -> Edits:
    """Else `fused=True` raises."""
    yield _add_to_devices(module, "_get_fused_kernels_supported_devices")


@patch("torch.optim")
def allow_capturable_optimizers(_package: ModuleType) -> Edits:
    """Their step counts then live on the device. Only the foreach forms refuse it."""
    supported = sys.modules["torch.optim.optimizer"]._get_capturable_supported_devices

    # torch.distributed.optim compiles it with TorchScript, which takes no lambda.
    def always_with_xla(supports_xla: bool = True) -> list[str]:
        return supported(True)  # type: ignore[no-any-return]

    for module in _optimizer_modules():
        if hasattr(module, supported.__name__):
            yield Replace(module, supported.__name__, always_with_xla)


@patch("torch.optim.adam")
def fuse_adam(adam: ModuleType) -> Edits:
    """The foreach form records nine ops for each parameter, and reads each step count twice."""
    foreach = adam._multi_tensor_adam

    @functools.wraps(foreach)
    def multi_tensor_adam(*lists: list[Any], **options: Any) -> None:
        parameters, steps = lists[0], lists[-1]
        if (
            torch.compiler.is_compiling()
            or options["differentiable"]
            or options["capturable"]
            or any(type(options[name]) is not float for name in ("lr", "beta1", "beta2"))
            or not _can_fuse(parameters)
        ):
            foreach(*lists, **options)
            return
        _C.count_steps(steps)
        fused = torch._fused_adamw_ if options["decoupled_weight_decay"] else torch._fused_adam_
        names = ("lr", "beta1", "beta2", "weight_decay", "eps", "amsgrad", "maximize")
        fused(*lists, **{name: options[name] for name in names})

    yield Replace(adam, "_multi_tensor_adam", multi_tensor_adam)


def _can_fuse(parameters: list[Any]) -> bool:
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    kinds = {(type(p), p.is_xla, p.dtype) for p in parameters}
    return any(kinds == {(kind, True, torch.float32)} for kind in (torch.nn.Parameter, dtensor))


@patch("torch.optim.adam", "torch.optim.adamax", "torch.optim.nadam", "torch.optim.radam")
def loop_over_tensor_betas(module: ModuleType) -> Edits:
    """The foreach forms refuse betas that are tensors. The loop, the CPU's default, takes them."""
    name = module.__name__.rpartition(".")[2]
    foreach: Callable[..., None] = getattr(module, f"_multi_tensor_{name}")
    loop: Callable[..., None] = getattr(module, f"_single_tensor_{name}")

    @functools.wraps(foreach)
    def step(parameters: list[Any], *lists: Any, **options: Any) -> None:
        has_tensor = any(isinstance(options[beta], torch.Tensor) for beta in ("beta1", "beta2"))
        is_refused = has_tensor and not options["capturable"] and any(p.is_xla for p in parameters)
        (loop if is_refused else foreach)(parameters, *lists, **options)

    yield Replace(module, f"_multi_tensor_{name}", step)


@patch("torch.distributed.tensor")
def step_dtensors_apart(module: ModuleType) -> Edits:
    """Tensor parallelism leaves some parameters plain. A foreach op refuses the mixture, which the
    loop that is the CPU's default takes."""
    group_by_dtype = Optimizer._group_tensors_by_device_and_dtype

    def group(tensorlistlist: Any, with_indices: bool = False) -> Any:
        groups: Any = group_by_dtype(tensorlistlist, with_indices)
        if torch.compiler.is_compiling():
            return groups
        for (device, dtype), (lists, indices) in list(groups.items()):
            spread = [isinstance(parameter, module.DTensor) for parameter in lists[0]]
            if device.type != "xla" or len(set(spread)) == 1:
                continue
            # The device's other spelling makes the second key.
            for key, mask in ((device, [not x for x in spread]), (torch.device("xla"), spread)):
                chosen = [list(compress(each, mask)) for each in lists]
                groups[key, dtype] = chosen, list(compress(indices, mask))
        return groups

    yield Replace(Optimizer, "_group_tensors_by_device_and_dtype", staticmethod(group))
