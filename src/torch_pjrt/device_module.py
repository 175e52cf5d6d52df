"""`torch.xla`: what PyTorch expects of a device's module."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from torch_pjrt import _C, plugin, ranks, steps, streams

Device = torch.device | str | int | None

# Without this, torch.utils.checkpoint does not restore the generator, and redraws its dropout.
_initialized = True

Event, Stream = streams.Event, streams.Stream
stream, set_stream = streams.stream, streams.set_stream
current_stream = default_stream = streams.current_stream


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return _C.is_running()


def init() -> None:
    _C.device_count()


def _is_in_bad_fork() -> bool:
    return _C.is_forked_child()


def device_count() -> int:
    """It loads the plugin only if nothing else can tell."""
    if _C.is_running() or (ranks.place().is_alone and plugin.description().count_devices() is None):
        return _C.device_count()
    return plugin.expected_device_count()


def current_device() -> int:
    return _C.current_device()


def index_of(device: Device) -> int:
    """The current device's for None or "xla". It raises if there is no such device."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is None or index == -1:
        return current_device()
    if index != 0 and not 0 < index < (count := device_count()):
        own = "one xla device, xla:0" if count == 1 else f"the devices xla:0 to xla:{count - 1}"
        raise ValueError(f"this process has {own}, but got {device!r}")
    return index


def set_device(device: Device) -> None:
    """Makes it the device that "xla" means on this thread."""
    index = index_of(device)
    if ranks.are_threads() and index != current_device():
        raise ValueError(f"rank {ranks.rank()} is a thread, and cannot leave for {device!r}")
    _C.set_device(index)


@contextlib.contextmanager
def device(device: Device) -> Iterator[None]:
    before = current_device()
    _C.set_device(index_of(device))
    try:
        yield
    finally:
        _C.set_device(before)


_on = device


def device_of(tensor: torch.Tensor) -> contextlib.AbstractContextManager[None]:
    return device(tensor.device if tensor.device.type == "xla" else None)


@dataclasses.dataclass(frozen=True)
class DeviceProperties:
    name: str
    platform: str
    #: The most bytes that its tensors and scratch may take.
    total_memory: int


def get_device_properties(device: Device = None) -> DeviceProperties:
    with _on(device):
        described = _C.device_description()
    return DeviceProperties(described["kind"], described["platform"], mem_get_info(device)[1])


def get_device_name(device: Device = None) -> str:
    """The plugin's name for its kind, such as "cpu" or "NVIDIA H100 80GB HBM3"."""
    return get_device_properties(device).name


def get_device_capability(device: Device = None) -> dict[str, Any]:
    """In the form of `torch.accelerator`'s."""
    index_of(device)
    names = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 half bfloat16 float double"
    dtypes = {getattr(torch, name) for name in names.split()} | {torch.cfloat, torch.cdouble}
    return {"supported_dtypes": dtypes - set(plugin.description().missing_dtypes)}


def synchronize(device: Device = None) -> None:
    """Waits for all of this rank's devices."""
    index_of(device)
    steps.sync(wait=True)


def manual_seed(seed: int) -> None:
    _C.default_generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    """A rank that is a thread seeds only its own device."""
    manual_seed(seed)
    _C.seed_own_devices(initial_seed())


def seed() -> None:
    _C.default_generator().seed()


def seed_all() -> None:
    seed()
    manual_seed_all(initial_seed())


def initial_seed() -> int:
    return _C.default_generator().initial_seed()


def get_rng_state(device: Device = None) -> torch.Tensor:
    with _on(device):
        return _C.default_generator().get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    with _on(device):
        _C.default_generator().set_state(new_state.cpu())


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: list[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def is_bf16_supported() -> bool:
    return True


def memory_allocated(device: Device = None) -> int:
    """The bytes of the computed tensors. What is only recorded takes none yet."""
    with _on(device):
        return _C.memory()[0]


def max_memory_allocated(device: Device = None) -> int:
    """The most bytes in use at once, with each program's scratch."""
    with _on(device):
        return _C.memory()[1]


memory_reserved = memory_allocated
max_memory_reserved = max_memory_allocated


def reset_peak_memory_stats(device: Device = None) -> None:
    with _on(device):
        _C.wait(False)
        _C.reset_peak_memory()


reset_max_memory_allocated = reset_peak_memory_stats


def reset_accumulated_memory_stats(device: Device = None) -> None:
    """`memory_stats` has no running totals to reset."""
    index_of(device)


def memory_stats(device: Device = None) -> dict[str, int]:
    """The figures above, under the keys of `torch.cuda.memory_stats`."""
    figures = {"current": memory_allocated(device), "peak": max_memory_allocated(device)}
    return {
        f"{kind}_bytes.all.{when}": value
        for kind in ("active", "allocated", "reserved")
        for when, value in figures.items()
    }


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    with _on(device):
        used, peak, limit = (value / 2**20 for value in _C.memory())
    return f"xla:{index_of(device)}: {used:.1f} MiB in use, {peak:.1f} at most, of {limit:.1f}"


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The bytes that are free, and the limit."""
    with _on(device):
        used, _, limit = _C.memory()
    return limit - used, limit


def empty_cache() -> None:
    """Returns freed memory to the system."""
    _C.trim_memory()
