"""torch.save, pickle, copy and deepcopy, which PyTorch does tensor by tensor on this device."""

import functools
from collections import OrderedDict
from types import ModuleType
from typing import Any

import torch

from torch_pjrt.patches.registry import Edits, Replace, patch


def _owns_xla_storage(tensor: torch.Tensor) -> bool:
    """Wrappers such as DTensor and FakeTensor name the device, but hold no data of their own."""
    with torch._C.DisableTorchFunction():
        return (
            tensor.device.type == "xla"
            and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
            and torch._C._has_storage(tensor)
            and not torch._is_functional_tensor(tensor)
        )


def _reduce_to_storage(tensor: torch.Tensor) -> tuple[Any, tuple[Any, ...]]:
    torch.utils.hooks.warn_if_has_hooks(tensor)
    storage = tensor.untyped_storage()
    own_dtype = torch.uint8 if tensor.dtype in torch.storage._new_dtypes() else tensor.dtype
    # A file gives each storage one dtype, so views of other dtypes state their own.
    dtype = vars(storage).setdefault("_saved_dtype", own_dtype)
    typed = torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
    geometry = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    hooks: OrderedDict[int, Any] = OrderedDict()
    arguments = typed, *geometry, tensor.requires_grad, hooks
    flags = torch._utils.get_tensor_metadata(tensor) or None
    if dtype == tensor.dtype:
        return torch._utils._rebuild_tensor_v2, (*arguments, flags)
    return torch._utils._rebuild_tensor_v3, (*arguments, tensor.dtype, flags)


@patch("torch._tensor")
def save_tensors_with_their_storage(module: ModuleType) -> Edits:
    """Else saved views part from their base, and `copy.copy` gives no alias."""
    stock_reduce = module.Tensor._reduce_ex_internal

    def reduce(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if _owns_xla_storage(tensor):
            return _reduce_to_storage(tensor)
        return stock_reduce(tensor, *args, **kwargs)

    yield Replace(module.Tensor, "_reduce_ex_internal", reduce)


@patch("torch._tensor")
def deep_copy_tensors_with_their_storage(module: ModuleType) -> Edits:
    """Else the copies of two views of one storage share nothing."""
    stock_copy = module.Tensor.__deepcopy__

    @functools.wraps(stock_copy)
    def deep_copy(tensor: torch.Tensor, memo: dict[Any, Any]) -> Any:
        if id(tensor) in memo or not _owns_xla_storage(tensor):
            return stock_copy(tensor, memo)
        copied = stock_copy(tensor, memo)
        storage = tensor.untyped_storage().__deepcopy__(memo)
        with torch.no_grad(), torch._C.DisableTorchFunction():
            copied.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
            torch._C._set_conj(copied, tensor.is_conj())
            torch._C._set_neg(copied, tensor.is_neg())
        return copied

    yield Replace(module.Tensor, "__deepcopy__", deep_copy)


@patch("torch._utils")
def load_tensors_saved_by_value(module: ModuleType) -> Edits:
    """Version 1 of our files holds a CPU copy of each tensor, as PyTorch/XLA's do. PyTorch cannot
    load one that requires grad, nor any if `map_location` is a function."""
    stock_rebuild = module._rebuild_device_tensor_from_cpu_tensor

    @functools.wraps(stock_rebuild)
    def rebuild(data: torch.Tensor, dtype: torch.dtype, device: str, requires_grad: bool) -> Any:
        if torch.device(device).type != "xla":
            return stock_rebuild(data, dtype, device, requires_grad)
        map_location = torch.serialization._serialization_tls.map_location
        if not callable(map_location):
            return stock_rebuild(data.detach(), dtype, device, requires_grad)
        storage: Any = data.detach().cpu().untyped_storage()
        moved = map_location(storage, device)
        target = device if moved is None else moved.device
        return data.detach().to(target, dtype).requires_grad_(requires_grad)

    yield Replace(module, "_rebuild_device_tensor_from_cpu_tensor", rebuild)
    # The table of what `weights_only` allows holds the function itself.
    torch._weights_only_unpickler._get_allowed_globals.cache_clear()
