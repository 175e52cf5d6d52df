"""Every change made to PyTorch itself, where it offers no hook.

None affects another device. tests/test_patches.py fails for each once PyTorch no longer needs it.
"""

import importlib

import torch

from torch_pjrt import device_module


def apply() -> None:
    _let_manual_seed_reach_the_device()
    _default_to_foreach()
    _refuse_byteswap()


def _let_manual_seed_reach_the_device() -> None:
    seed_others = torch.random._seed_custom_device

    def seed_custom_device(seed: int) -> None:
        device_module.manual_seed(seed)
        seed_others(seed)

    torch.random._seed_custom_device = seed_custom_device


def _default_to_foreach() -> None:
    name = "_get_foreach_kernels_supported_devices"
    others = getattr(torch.utils._foreach_utils, name)

    def supported_devices() -> list[str]:
        return [*others(), "xla"]

    for module in ("torch.utils._foreach_utils", "torch.optim.optimizer", "torch.optim.swa_utils"):
        setattr(importlib.import_module(module), name, supported_devices)


def _refuse_byteswap() -> None:
    """It would write through the storage's address, which is not real."""
    swap = torch.UntypedStorage._byteswap

    def byteswap(storage: torch.UntypedStorage, size: int) -> None:
        if storage.device.type == "xla":
            raise RuntimeError("byteswap: expected a storage in host memory, got one on xla")
        swap(storage, size)

    torch.UntypedStorage._byteswap = byteswap  # type: ignore[assignment, method-assign]
