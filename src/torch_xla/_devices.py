"""This process's devices, under their several names."""

import torch

from torch_pjrt import device_module
from torch_xla import runtime


def device(index: int | None = None) -> torch.device:
    """The current device, which `index` changes."""
    device_module.set_device(index)
    return torch.device("xla", device_module.current_device())


def devices() -> list[torch.device]:
    return [torch.device("xla", index) for index in range(device_count())]


def real_devices() -> list[str]:
    """The hardware's kind and each device's place in the job, such as "CPU:0"."""
    first = runtime.process_index() * device_count()
    return [f"{runtime.device_type()}:{first + index}" for index in range(device_count())]


def device_count() -> int:
    return runtime.addressable_device_count()


def manual_seed(seed: int, device: device_module.Device = None) -> None:
    with device_module.device(None if device == "" else device):
        device_module.manual_seed(seed)
