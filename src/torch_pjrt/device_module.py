"""`torch.xla`: what PyTorch expects of a device's module."""

import contextlib

import torch

from torch_pjrt import _C, steps

Device = torch.device | str | int | None

# Without this, torch.utils.checkpoint does not restore the generator, and redraws its dropout.
_initialized = True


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


def initial_seed() -> int:
    return _C.default_generator().initial_seed()


def get_rng_state(device: Device = None) -> torch.Tensor:
    set_device(device)
    return _C.default_generator().get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    set_device(device)
    _C.default_generator().set_state(new_state.cpu())
