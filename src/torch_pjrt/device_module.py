"""`torch.xla`: what PyTorch expects of a device's module."""

import contextlib

import torch

from torch_pjrt import _C, steps, streams

Device = torch.device | str | int | None

# Without this, torch.utils.checkpoint does not restore the generator, and redraws its dropout.
_initialized = True

Event, Stream = streams.Event, streams.Stream
stream, current_stream = streams.stream, streams.current_stream


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return _C.is_running()


def _is_in_bad_fork() -> bool:
    return _C.is_forked_child()


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: Device) -> None:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index not in (None, -1, 0):
        raise ValueError(f"each process drives one xla device, xla:0, but got {device!r}")


def device(device: Device) -> contextlib.AbstractContextManager[None]:
    set_device(device)
    return contextlib.nullcontext()


def synchronize(device: Device = None) -> None:
    set_device(device)
    steps.sync(wait=True)


def manual_seed(seed: int) -> None:
    _C.default_generator().manual_seed(int(seed))


manual_seed_all = manual_seed


def seed() -> None:
    _C.default_generator().seed()


def initial_seed() -> int:
    return _C.default_generator().initial_seed()


def get_rng_state(device: Device = None) -> torch.Tensor:
    set_device(device)
    return _C.default_generator().get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    set_device(device)
    _C.default_generator().set_state(new_state.cpu())


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: list[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def is_bf16_supported() -> bool:
    return True


def memory_allocated(device: Device = None) -> int:
    """The bytes of the computed tensors. What is only recorded takes none yet."""
    set_device(device)
    return _C.memory()[0]


def max_memory_allocated(device: Device = None) -> int:
    """The most bytes in use at once, with each program's scratch."""
    set_device(device)
    return _C.memory()[1]


memory_reserved = memory_allocated
max_memory_reserved = max_memory_allocated


def reset_peak_memory_stats(device: Device = None) -> None:
    set_device(device)
    _C.wait(False)
    _C.reset_peak_memory()


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The bytes that are free, and the limit."""
    set_device(device)
    used, _, limit = _C.memory()
    return limit - used, limit


def empty_cache() -> None:
    """Returns freed memory to the system."""
    _C.trim_memory()
