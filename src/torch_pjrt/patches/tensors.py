"""Functions of tensors that refuse the device by its name."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch.utils.dlpack import DLDeviceType

from torch_pjrt.patches.registry import Edits, Replace, patch


def _names_xla(device: object) -> bool:
    return isinstance(device, str | torch.device) and torch.device(device).type == "xla"


@patch("torch._tensor")
def accept_own_type_names(module: ModuleType) -> Edits:
    """`x.type()` gives "torch.xla.FloatTensor", which `y.type(name)` does not know."""
    stock_type = module.Tensor.type

    @functools.wraps(stock_type)
    def convert(tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dtype, str) or not dtype.startswith("torch.xla."):
            return stock_type(tensor, dtype, *args, **kwargs)
        on_host = stock_type(torch.empty(0, device="cpu"), dtype.replace(".xla", "", 1))
        device = tensor.device if tensor.device.type == "xla" else "xla"
        return tensor.to(device, on_host.dtype, *args, **kwargs)

    yield Replace(module.Tensor, "type", convert)


@patch("torch._tensor")
def pin_memory_without_an_accelerator(module: ModuleType) -> Edits:
    """Only an accelerator of PyTorch's own can pin memory. A plugin stages uploads by itself, so
    a plain copy serves as well."""
    stock_pin, stock_is_pinned = module.Tensor.pin_memory, module.Tensor.is_pinned

    def is_marked(tensor: torch.Tensor) -> bool:
        has_storage = type(tensor) is torch.Tensor and torch._C._has_storage(tensor)
        return has_storage and "_is_pinned_for_xla" in vars(tensor.untyped_storage())

    @functools.wraps(stock_pin)
    def pin_memory(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        is_for_xla = any(map(_names_xla, (*args, *kwargs.values())))
        if not tensor.is_cpu or (not is_for_xla and torch.accelerator.is_available()):
            return stock_pin(tensor, *args, **kwargs)
        if is_marked(tensor):
            return tensor
        copied = tensor.clone()
        if torch._C._has_storage(copied):
            vars(copied.untyped_storage())["_is_pinned_for_xla"] = True
        return copied

    @functools.wraps(stock_is_pinned)
    def is_pinned(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return is_marked(tensor) or stock_is_pinned(tensor, *args, **kwargs)

    yield Replace(module.Tensor, "pin_memory", pin_memory)
    yield Replace(module.Tensor, "is_pinned", is_pinned)


@patch("torch")
def exchange_dlpack_by_copying(module: ModuleType) -> Edits:
    """PyTorch refuses. A buffer may be donated, so it is never lent: a host copy is exported."""
    dlpack = module.utils.dlpack
    stock_export, stock_device = module.Tensor.__dlpack__, module.Tensor.__dlpack_device__
    stock_to, stock_from = dlpack.to_dlpack, dlpack.from_dlpack

    def exported(tensor: Any) -> Any:
        return tensor.cpu() if getattr(tensor, "is_xla", False) else tensor

    def refuse_to_share(copy: bool | None) -> None:
        if copy is False:
            raise BufferError("DLPack: xla memory is exchanged by a copy, but got copy=False")

    @functools.wraps(stock_export)
    def export(tensor: torch.Tensor, **options: Any) -> Any:
        if tensor.device.type == "xla":
            refuse_to_share(options.get("copy"))
        return stock_export(exported(tensor), **options)

    @functools.wraps(stock_device)
    def device_of(tensor: torch.Tensor) -> Any:
        return (DLDeviceType.kDLCPU, 0) if tensor.device.type == "xla" else stock_device(tensor)

    @functools.wraps(stock_to)
    def to_dlpack(data: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return stock_to(exported(data), *args, **kwargs)

    @functools.wraps(stock_from)
    def from_dlpack(ext_tensor: Any, **options: Any) -> Any:
        device, copy = options.get("device"), options.get("copy")
        if getattr(ext_tensor, "is_xla", False) and (device is None or _names_xla(device)):
            return ext_tensor.detach().to(device, copy=bool(copy))
        if not _names_xla(device):
            return stock_from(ext_tensor, **options)
        refuse_to_share(copy)
        return stock_from(ext_tensor).to(device)

    yield Replace(module.Tensor, "__dlpack__", export)
    yield Replace(module.Tensor, "__dlpack_device__", device_of)
    for namespace in (module, dlpack):
        yield Replace(namespace, "to_dlpack", to_dlpack)
        yield Replace(namespace, "from_dlpack", from_dlpack)


@patch("torch.nn.attention.flex_attention")
def allow_flex_attention(module: ModuleType) -> Edits:
    """It checks a list of devices, though its unfused form is made of ordinary ops."""
    stock_validate = module._validate_device

    def validate_device(query: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        if query.device.type != "xla":
            stock_validate(query, *args, **kwargs)

    yield Replace(module, "_validate_device", validate_device)
