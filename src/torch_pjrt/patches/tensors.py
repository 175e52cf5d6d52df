"""Seeds, storages and activation checkpoints."""

from types import ModuleType
from typing import Any

import torch

from torch_pjrt import _C, device_module
from torch_pjrt._import_hook import after_import


def apply() -> None:
    _let_manual_seed_reach_the_device()
    _refuse_byteswap()
    _let_storages_be_resized()
    after_import("torch.utils.checkpoint", _fence_recomputation)


def _let_manual_seed_reach_the_device() -> None:
    seed_others = torch.random._seed_custom_device

    def seed_custom_device(seed: int) -> None:
        device_module.manual_seed_all(seed)
        seed_others(seed)

    torch.random._seed_custom_device = seed_custom_device


def _refuse_byteswap() -> None:
    """It would write through the storage's address, which is not real."""
    swap = torch.UntypedStorage._byteswap

    def byteswap(storage: torch.UntypedStorage, size: int) -> None:
        if storage.device.type == "xla":
            raise RuntimeError("byteswap: expected a storage in host memory, got one on xla")
        swap(storage, size)

    torch.UntypedStorage._byteswap = byteswap  # type: ignore[assignment, method-assign]


def _let_storages_be_resized() -> None:
    """This is how FSDP frees a gathered parameter, and later refills it."""
    resize_others = torch.UntypedStorage.resize_

    def resize_(storage: torch.UntypedStorage, size: int) -> Any:
        if storage.device.type != "xla":
            return resize_others(storage, size)
        _C.resize_storage(storage, size)
        return storage

    torch.UntypedStorage.resize_ = resize_  # type: ignore[assignment, method-assign]


def _fence_recomputation(checkpoint: ModuleType) -> None:
    """Else XLA merges the recomputation with the first run, and keeps all that made."""

    def fence(arguments: Any) -> Any:
        leaves = torch.utils._pytree.tree_leaves(arguments)
        if tensors := [x for x in leaves if type(x) is torch.Tensor and x.device.type == "xla"]:
            _C.fence([x for x in tensors if torch._C._has_storage(x)])
        return arguments

    detach, start_frame = checkpoint.detach_variable, checkpoint._CheckpointFrame.__init__

    def start_fenced_frame(frame: Any, recompute: Any, *args: Any, **kwargs: Any) -> None:
        start_frame(frame, lambda *inputs: recompute(*fence(inputs)), *args, **kwargs)

    vars(checkpoint)["detach_variable"] = lambda inputs: detach(fence(inputs))
    checkpoint._CheckpointFrame.__init__ = start_fenced_frame
