"""What `xm` says of devices, their memory and their generators."""

import contextlib
import re
from collections.abc import Iterator, Sequence

import torch

from torch_pjrt import _C, device_module
from torch_xla import _devices, _replication, runtime

__all__ = [
    "fork_rng",
    "get_memory_info",
    "get_rng_state",
    "get_xla_supported_devices",
    "is_xla_tensor",
    "parse_xla_device",
    "set_replication",
    "set_rng_state",
    "xla_device",
    "xla_device_hw",
    "xla_device_kind",
    "xla_real_devices",
    "xla_replication_devices",
]

Device = device_module.Device


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    return _devices.device(n)


def is_xla_tensor(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "xla"


def parse_xla_device(device: str) -> tuple[str, int] | None:
    """("CPU", 0) for "CPU:0"."""
    match = re.fullmatch(r"([A-Z]+):(\d+)", device)
    return (match[1], int(match[2])) if match else None


def get_xla_supported_devices(
    max_devices: int | str | None = None, *older: int | None, devkind: str | None = None
) -> list[str]:
    """Until 2.8 `devkind` came first, and that order still works."""
    if older or isinstance(max_devices, str):
        devkind, max_devices = str(max_devices or ""), next(iter(older), None)
    if devkind and devkind.upper() != runtime.device_type():
        return []
    return [str(device) for device in _devices.devices()][: max_devices or None]


def _real_device(device: Device) -> str:
    real = dict(zip(map(str, _devices.devices()), _devices.real_devices(), strict=True))
    if (name := real.get(str(device), str(device))) not in real.values():
        raise RuntimeError(f"expected a device of this process, {' or '.join(real)}, got {device}")
    return name


def xla_real_devices(devices: Sequence[Device] | None = None) -> list[str]:
    return [_real_device(device) for device in devices or _devices.devices()]


def xla_device_hw(device: Device) -> str:
    return _real_device(device).partition(":")[0]


def xla_device_kind(device: Device = None) -> str:
    with device_module.device(device or None):
        return str(_C.device_description()["kind"])


def xla_replication_devices(local_devices: Sequence[Device] | None = None) -> list[str]:
    """The real names of all the job's devices."""
    if xla_real_devices(local_devices) != _devices.real_devices():
        raise RuntimeError(f"expected all of this process's devices, got {local_devices}")
    return [f"{runtime.device_type()}:{n}" for n in range(runtime.global_device_count())]


def set_replication(device: Device, devices: Sequence[Device] | None) -> None:
    """With no `devices`, this rank's collectives span itself alone from now on."""
    device_module.index_of(device)
    _replication.turn(on=bool(devices and xla_replication_devices(devices)))


class _MemoryInfo(dict[str, int]):
    def __missing__(self, key: str) -> int:
        """The keys that older scripts and Lightning read."""
        limit = self["bytes_limit"]
        return {"kb_total": limit, "kb_free": limit - self["bytes_used"]}[key] // 1024


def get_memory_info(device: Device = None) -> dict[str, int]:
    with device_module.device(device or None):
        return _MemoryInfo(
            bytes_used=device_module.memory_allocated(),
            bytes_limit=device_module.mem_get_info()[1],
            peak_bytes_used=device_module.max_memory_allocated(),
        )


def set_rng_state(seed: int, device: Device = None) -> None:
    _devices.manual_seed(seed, device)


def get_rng_state(device: Device = None) -> int:
    """A seed, within int64, that continues the generator's stream from here."""
    with device_module.device(device or None):
        return _C.continuing_seed()


@contextlib.contextmanager
def fork_rng(device: Device = None, enabled: bool = True) -> Iterator[None]:
    state = device_module.get_rng_state(device or None)
    try:
        yield
    finally:
        if enabled:
            device_module.set_rng_state(state, device or None)
