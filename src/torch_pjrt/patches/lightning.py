"""Lightning and Fabric. Their XLA accelerator, "tpu", is there for a run that names it, and for
no other: `accelerator="auto"` chooses what it did before this package was installed."""

import contextlib
import functools
import io
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from torch_pjrt import plugin, ranks, steps
from torch_pjrt.distributed import process_groups
from torch_pjrt.patches.registry import Edits, Replace, patch

_FABRICS = ("lightning.fabric", "lightning_fabric")
_TRAINERS = ("lightning.pytorch", "pytorch_lightning")


def _in_fabric(module: str) -> list[str]:
    return [f"{package}.{module}" for package in _FABRICS]


def _in_both(module: str) -> list[str]:
    return [f"{package}.{module}" for package in _FABRICS + _TRAINERS]


@patch(*_in_fabric("accelerators.xla"))
def offer_the_accelerator_on_request(module: ModuleType) -> Edits:
    """Lightning asks the base class when it chooses, and an instance's class when it was told."""
    accelerator, check_devices = module.XLAAccelerator, module._check_tpu_devices_valid

    @functools.cache
    def available(kind: type) -> type:
        members = {"is_available": staticmethod(lambda: True), "__reduce__": lambda _: (kind, ())}
        return type(kind.__name__, (kind,), members)

    def make(kind: Any, *_args: object, **_kwargs: object) -> object:
        return object.__new__(kind if kind.is_available() else available(kind))

    def count_devices() -> int:
        is_launched = dist.is_torchelastic_launched()
        return ranks.local_world_size() if is_launched else plugin.local_device_count()

    def make_and_check_devices(devices: object, *args: Any, **kwargs: Any) -> None:
        if dist.is_torchelastic_launched():
            if ranks.world_size() > 1 and devices != count_devices():
                raise ValueError(
                    f"torchrun has started {count_devices()} ranks here, but got devices={devices}"
                )
        elif isinstance(devices, int) and devices > 1 and plugin.device_type() == "CPU":
            os.environ["CPU_NUM_DEVICES"] = str(devices)
        check_devices(devices, *args, **kwargs)

    yield Replace(accelerator, "__new__", staticmethod(make))
    yield Replace(accelerator, "is_available", staticmethod(lambda: False))
    yield Replace(accelerator, "auto_device_count", staticmethod(count_devices))
    yield Replace(module, "_check_tpu_devices_valid", make_and_check_devices)
    # It takes the version from the metadata of a distribution named torch_xla.
    yield Replace(module, "_XLA_GREATER_EQUAL_2_1", True)
    yield Replace(module, "_XLA_GREATER_EQUAL_2_5", True)


@patch(*_in_both("strategies.launchers.xla"))
def run_in_place_under_torchrun(module: ModuleType) -> Edits:
    """Every rank would wait for the result that the first sends to the process that forked it."""
    fork = module._XLALauncher.launch

    def launch(self: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not dist.is_torchelastic_launched():
            return fork(self, function, *args, **kwargs)
        kwargs.pop("trainer", None)
        return function(*args, **kwargs)

    yield Replace(module._XLALauncher, "launch", launch)


@patch(*_in_both("strategies.xla"), *_in_fabric("strategies.xla_fsdp"))
def broadcast_objects_of_any_size(module: ModuleType) -> Edits:
    """Each rank would receive into the pickle of its own object, whatever the sender's size."""
    strategy = getattr(module, "XLAFSDPStrategy", None) or module.XLAStrategy
    broadcast_tensor = strategy.broadcast

    def broadcast(self: Any, obj: Any, src: int = 0, *args: Any, **kwargs: Any) -> Any:
        if not self._launched or isinstance(obj, torch.Tensor):
            return broadcast_tensor(self, obj, src, *args, **kwargs)
        steps.end_step("Lightning broadcast an object")
        saved = io.BytesIO()
        torch.save(obj if self.global_rank == src else None, saved)
        payload = process_groups.gather_bytes(range(ranks.world_size()), saved.getvalue())[src]
        return torch.load(io.BytesIO(payload), map_location="cpu", weights_only=False)

    yield Replace(strategy, "broadcast", broadcast)


@patch(*_in_both("plugins.precision.xla"))
def convert_to_true_precision(module: ModuleType) -> Edits:
    """It relies on XLA_USE_BF16, under which PyTorch/XLA's float32 tensors held bfloat16."""
    precision, set_up = module.XLAPrecision, module.XLAPrecision.__init__

    @functools.wraps(set_up)
    def set_up_without_variables(self: Any, *args: Any, **kwargs: Any) -> None:
        set_up(self, *args, **kwargs)
        self.teardown()

    def convert_module(self: Any, model: torch.nn.Module) -> torch.nn.Module:
        return model if self._desired_dtype == torch.float32 else model.to(self._desired_dtype)

    def convert_input(self: Any, data: Any) -> Any:
        def convert(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self._desired_dtype) if tensor.is_floating_point() else tensor

        return (
            data
            if self._desired_dtype == torch.float32
            else tree_map_only(torch.Tensor, convert, data)
        )

    yield Replace(precision, "__init__", set_up_without_variables)
    yield Replace(precision, "convert_module", convert_module)
    yield Replace(precision, "convert_input", convert_input)


@patch(*_in_both("plugins.precision.xla"))
def mix_precision_in_bfloat16(module: ModuleType) -> Edits:
    """It refuses `precision="bf16-mixed"`, although autocast works on the device."""
    precision, set_up = module.XLAPrecision, module.XLAPrecision.__init__

    @functools.wraps(set_up)
    def set_up_mixed(self: Any, precision: str = "32-true", *args: Any, **kwargs: Any) -> None:
        set_up(self, "32-true" if precision == "bf16-mixed" else precision, *args, **kwargs)
        self.precision = precision

    def forward_context(self: Any) -> contextlib.AbstractContextManager[object]:
        if self.precision == "bf16-mixed":
            return torch.autocast("xla", torch.bfloat16)
        return contextlib.nullcontext()

    yield Replace(precision, "__init__", set_up_mixed)
    yield Replace(precision, "forward_context", forward_context)
