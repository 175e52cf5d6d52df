"""This process's one device, under its several names."""

import torch

from torch_pjrt import device_module
from torch_xla import runtime


def device(index: int | None = None) -> torch.device:
    device_module.set_device(index)
    return torch.device("xla", 0)


def devices() -> list[torch.device]:
    return [device()]


def real_devices() -> list[str]:
    """The hardware's kind and its place in the job, such as "CPU:0"."""
    return [f"{runtime.device_type()}:{runtime.global_ordinal()}"]


def device_count() -> int:
    return device_module.device_count()


def manual_seed(seed: int, device: device_module.Device = None) -> None:
    device_module.set_device(device or None)
    device_module.manual_seed(seed)
