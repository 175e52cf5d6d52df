"""`torch.accelerator` and `torch.Event`, whose list of accelerators is fixed in C++.

Where PyTorch has none, they mean the device to the user's own code. To PyTorch and to installed
libraries they do only if it is named: those ask on behalf of CPU programs too, as a DataLoader does
before pinning memory.
"""

import functools
import site
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import torch

from torch_pjrt import device_module, settings
from torch_pjrt.patches.registry import Edits, Replace, patch

_stock_device_count = torch.accelerator.device_count


@functools.cache
def _library_folders() -> tuple[str, ...]:
    return (*site.getsitepackages(), site.getusersitepackages(), *torch.__path__)


def _is_the_users(caller: FrameType) -> bool:
    # Dynamo folds the user's calls into constants from there.
    is_traced = caller.f_globals.get("__name__") == "torch._dynamo.variables.torch"
    is_ours = caller.f_globals.get("__name__", "").startswith(("torch_pjrt.", "torch_xla."))
    return is_traced or not (is_ours or caller.f_code.co_filename.startswith(_library_folders()))


def _means_the_device(caller: FrameType, arguments: tuple[object, ...]) -> bool:
    for argument in arguments:
        device = argument.device if isinstance(argument, torch.Stream) else argument
        if isinstance(device, str | torch.device):
            return torch.device(device).type == "xla"
    is_opted_out = (settings.use_torch_xla() or "").lower() in settings.FALSE
    return not is_opted_out and _is_the_users(caller) and _stock_device_count() == 0


def _current_stream(device: device_module.Device = None) -> torch.Stream:
    return torch.Stream(0, device_module.index_of(device), device_module.Stream.device_type)


def _counterparts() -> dict[str, Callable[..., object]]:
    alike = (
        "device_count",
        "empty_cache",
        "get_device_capability",
        "is_available",
        "max_memory_allocated",
        "max_memory_reserved",
        "memory_allocated",
        "memory_reserved",
        "memory_stats",
        "reset_accumulated_memory_stats",
        "reset_peak_memory_stats",
        "set_stream",
        "synchronize",
    )
    return {name: getattr(device_module, name) for name in alike} | {
        "current_accelerator": lambda check_available=False: torch.device("xla"),
        "current_device_idx": device_module.current_device,
        "current_device_index": device_module.current_device,
        "current_stream": _current_stream,
        "get_memory_info": device_module.mem_get_info,
        "set_device_idx": device_module.set_device,
        "set_device_index": device_module.set_device,
    }


def _either(stock: Callable[..., object], ours: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(stock)
    def call(*args: object, **kwargs: object) -> object:
        return (ours if _means_the_device(sys._getframe(1), args) else stock)(*args, **kwargs)

    return call


@patch("torch.accelerator")
def stand_in_as_the_accelerator(module: ModuleType) -> Edits:
    """Else a script that is written for any accelerator finds none, or raises."""
    for name, ours in _counterparts().items():
        if hasattr(module, name):  # The deprecated ones will go.
            yield Replace(module, name, _either(getattr(module, name), ours))
    stock_enter, stock_exit = module.device_index.__enter__, module.device_index.__exit__

    def enter(context: Any) -> None:
        if not _means_the_device(sys._getframe(1), ()):
            return stock_enter(context)  # type: ignore[no-any-return]
        context.on_xla = device_module.device(context.idx)
        return context.on_xla.__enter__()  # type: ignore[no-any-return]

    def leave(context: Any, *error: object) -> None:
        ours = vars(context).pop("on_xla", None)
        ours.__exit__(None, None, None) if ours else stock_exit(context, *error)

    yield Replace(module.device_index, "__enter__", enter)
    yield Replace(module.device_index, "__exit__", leave)


@patch("torch")
def default_events_to_the_device(module: ModuleType) -> Edits:
    """Without an accelerator, `torch.Event()` is the CPU's, and raises when it is recorded."""
    stock = module.Event

    class ActsAsStock(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return cls.__subclasscheck__(type(instance))

        def __subclasscheck__(cls, kind: type) -> bool:
            return issubclass(kind, stock) if cls is Event else super().__subclasscheck__(kind)

    class Event(stock, metaclass=ActsAsStock):  # type: ignore[misc, valid-type]
        __doc__, __module__, __qualname__ = stock.__doc__, "torch", "Event"

        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not Event:
                return super().__new__(cls, *args, **kwargs)
            is_unnamed = not args and kwargs.get("device") is None
            if is_unnamed and _means_the_device(sys._getframe(1), ()):
                kwargs["device"] = "xla"
            return stock(*args, **kwargs)

    yield Replace(module, "Event", Event)
