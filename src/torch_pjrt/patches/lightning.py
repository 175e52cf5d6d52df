"""Lightning and Fabric. Their XLA accelerator, "tpu", is there for a run that names it, and for
no other: `accelerator="auto"` chooses what it did before this package was installed."""

import functools
import io
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from torch_pjrt import distributed, plugin, ranks, steps
from torch_pjrt._import_hook import after_library_import


def apply() -> None:
    for fabric, trainer in (
        ("lightning.fabric", "lightning.pytorch"),
        ("lightning_fabric", "pytorch_lightning"),
    ):
        after_library_import(f"{fabric}.accelerators.xla", _offer_the_accelerator_on_request)
        after_library_import(f"{fabric}.strategies.xla_fsdp", _broadcast_objects_of_any_size)
        for package in (fabric, trainer):
            after_library_import(f"{package}.strategies.xla", _broadcast_objects_of_any_size)
            after_library_import(
                f"{package}.strategies.launchers.xla", _run_in_place_under_torchrun
            )
            after_library_import(f"{package}.plugins.precision.xla", _convert_to_true_precision)


def _offer_the_accelerator_on_request(module: ModuleType) -> None:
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

    def make_and_check_devices(devices: object) -> None:
        if dist.is_torchelastic_launched():
            if ranks.world_size() > 1 and devices != count_devices():
                raise ValueError(
                    f"torchrun has started {count_devices()} ranks here, but got devices={devices}"
                )
        elif isinstance(devices, int) and devices > 1 and plugin.device_type() == "CPU":
            os.environ["CPU_NUM_DEVICES"] = str(devices)
        check_devices(devices)

    accelerator.__new__ = make
    accelerator.is_available = staticmethod(lambda: False)
    accelerator.auto_device_count = staticmethod(count_devices)
    # It takes the version from the metadata of a distribution named torch_xla.
    vars(module).update(_XLA_GREATER_EQUAL_2_1=True, _XLA_GREATER_EQUAL_2_5=True)
    vars(module)["_check_tpu_devices_valid"] = make_and_check_devices


def _run_in_place_under_torchrun(module: ModuleType) -> None:
    """Every rank would wait for the result that the first sends to the process that forked it."""
    fork = module._XLALauncher.launch

    def launch(self: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not dist.is_torchelastic_launched():
            return fork(self, function, *args, **kwargs)
        kwargs.pop("trainer", None)
        return function(*args, **kwargs)

    module._XLALauncher.launch = launch


def _broadcast_objects_of_any_size(module: ModuleType) -> None:
    """Each rank would receive into the pickle of its own object, whatever the sender's size."""
    strategy = getattr(module, "XLAFSDPStrategy", None) or module.XLAStrategy
    broadcast_tensor = strategy.broadcast

    def broadcast(self: Any, obj: Any, src: int = 0) -> Any:
        if not self._launched or isinstance(obj, torch.Tensor):
            return broadcast_tensor(self, obj, src)
        steps.end_step("Lightning broadcast an object")
        saved = io.BytesIO()
        torch.save(obj if self.global_rank == src else None, saved)
        payload = distributed.gather_bytes(range(ranks.world_size()), saved.getvalue())[src]
        return torch.load(io.BytesIO(payload), map_location="cpu", weights_only=False)

    strategy.broadcast = broadcast


def _convert_to_true_precision(module: ModuleType) -> None:
    """It relies on XLA_USE_BF16, under which PyTorch/XLA's float32 tensors held bfloat16."""
    precision, set_up = module.XLAPrecision, module.XLAPrecision.__init__

    @functools.wraps(set_up)
    def set_up_without_variables(self: Any, *args: Any, **kwargs: Any) -> None:
        set_up(self, *args, **kwargs)
        self.teardown()

    def convert_module(self: Any, model: torch.nn.Module) -> torch.nn.Module:
        return model if self.precision == "32-true" else model.to(self._desired_dtype)

    def convert_input(self: Any, data: Any) -> Any:
        def convert(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self._desired_dtype) if tensor.is_floating_point() else tensor

        return data if self.precision == "32-true" else tree_map_only(torch.Tensor, convert, data)

    precision.__init__ = set_up_without_variables
    precision.convert_module, precision.convert_input = convert_module, convert_input
