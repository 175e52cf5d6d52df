"""The fast forms of torch.optim, which PyTorch keeps for a fixed list of devices."""

import functools
import importlib
import sys
from itertools import compress
from types import ModuleType
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, _get_capturable_supported_devices

from torch_pjrt import _C
from torch_pjrt._import_hook import after_import


def apply() -> None:
    _default_to_foreach()
    after_import("torch.distributed.tensor", _step_dtensors_apart)
    _allow_fused_optimizers()
    _allow_capturable_optimizers()
    _fuse_adam()


def _add_to_devices(function: str, *importers: str) -> None:
    others = getattr(torch.utils._foreach_utils, function)

    def supported_devices() -> list[str]:
        return [*others(), "xla"]

    for module in importers:
        setattr(importlib.import_module(module), function, supported_devices)


def _default_to_foreach() -> None:
    importers = ("torch.utils._foreach_utils", "torch.optim.optimizer", "torch.optim.swa_utils")
    _add_to_devices("_get_foreach_kernels_supported_devices", *importers)


def _step_dtensors_apart(module: ModuleType) -> None:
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

    Optimizer._group_tensors_by_device_and_dtype = staticmethod(group)  # type: ignore[method-assign]


def _allow_fused_optimizers() -> None:
    _add_to_devices("_get_fused_kernels_supported_devices", "torch.optim.optimizer")


def _allow_capturable_optimizers() -> None:
    """Their step counts then live on the device. Only the foreach forms refuse it."""
    supported = _get_capturable_supported_devices
    name = supported.__name__

    # torch.distributed.optim compiles it with TorchScript, which takes no lambda.
    def always_with_xla(supports_xla: bool = True) -> list[str]:
        return supported(True)

    for module in [each for key, each in sys.modules.items() if key.startswith("torch.optim.")]:
        if hasattr(module, name):
            setattr(module, name, always_with_xla)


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
            or not _can_fuse(parameters)
        ):
            foreach(*lists, **options)
            return
        _C.count_steps(steps)
        fused = torch._fused_adamw_ if options["decoupled_weight_decay"] else torch._fused_adam_
        names = ("lr", "beta1", "beta2", "weight_decay", "eps", "amsgrad", "maximize")
        fused(*lists, **{name: options[name] for name in names})

    vars(adam)["_multi_tensor_adam"] = multi_tensor_adam


def _can_fuse(parameters: list[Any]) -> bool:
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    kinds = {(type(p), p.is_xla, p.dtype) for p in parameters}
    return any(kinds == {(kind, True, torch.float32)} for kind in (torch.nn.Parameter, dtensor))
