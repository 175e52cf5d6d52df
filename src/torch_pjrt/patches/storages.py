"""The methods of a storage that refuse the device, or use its address, which is not real."""

from types import ModuleType
from typing import Any

import torch

from torch_pjrt import _C
from torch_pjrt.patches.registry import Edits, Replace, patch


@patch("torch.storage")
def construct_storages(module: ModuleType) -> Edits:
    """The constructor has a fixed list of devices, and `clone` and `to` call it."""
    stock_new = module.UntypedStorage.__new__

    def new(kind: type, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if not isinstance(device, str | torch.device) or torch.device(device).type != "xla":
            return stock_new(kind, *args, **kwargs)
        if args and not isinstance(args[0], int):
            return torch.tensor(list(*args), dtype=torch.uint8, **kwargs).untyped_storage()
        return torch.empty(args or (0,), dtype=torch.uint8, **kwargs).untyped_storage()

    yield Replace(module.UntypedStorage, "__new__", staticmethod(new))


@patch("torch.storage")
def resize_storages(module: ModuleType) -> Edits:
    """This is how FSDP frees a gathered parameter, and later refills it."""
    stock_resize = module.UntypedStorage.resize_

    def resize_(storage: torch.UntypedStorage, size: int) -> Any:
        if storage.device.type != "xla":
            return stock_resize(storage, size)
        _C.resize_storage(storage, size)
        return storage

    yield Replace(module.UntypedStorage, "resize_", resize_)


@patch("torch.storage")
def swap_bytes_of_storages(module: ModuleType) -> Edits:
    """PyTorch would write through the address."""
    stock_swap = module.UntypedStorage._byteswap

    def byteswap(storage: torch.UntypedStorage, size: int) -> None:
        on_host = storage.cpu() if storage.device.type == "xla" else storage
        stock_swap(on_host, size)
        if on_host is not storage:
            storage.copy_(on_host)

    yield Replace(module.UntypedStorage, "_byteswap", byteswap)


@patch("torch.storage")
def pickle_storages(module: ModuleType) -> Edits:
    """Pickle, and torch.save's older format, would read and write through the address."""
    kind = module.UntypedStorage
    stock_write, stock_read = kind._write_file, kind._set_from_file

    def write_file(storage: torch.UntypedStorage, *args: Any) -> Any:
        return stock_write(storage.cpu() if storage.device.type == "xla" else storage, *args)

    def set_from_file(storage: torch.UntypedStorage, *args: Any) -> Any:
        if storage.device.type != "xla":
            return stock_read(storage, *args)
        return storage.copy_(stock_read(kind(storage.nbytes(), device="cpu"), *args))

    yield Replace(kind, "_write_file", write_file)
    yield Replace(kind, "_set_from_file", set_from_file)
