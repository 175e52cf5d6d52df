"""Walks batches and checkpoints, whose containers are too varied for torch's pytrees."""

import copy
import dataclasses
import types
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, torch.Tensor)


class DataWrapper:
    """A base for containers that say for themselves which of their tensors may be moved."""

    def get_tensors(self) -> list[torch.Tensor]:
        raise NotImplementedError(f"{type(self).__name__} must define get_tensors")

    def from_tensors(self, tensors: list[torch.Tensor]) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define from_tensors")


def rewrite(data: Any, select: Callable[[Any], bool], change: Callable[[Any], Any]) -> Any:
    """`data` with each selected item changed, once however often it occurs.

    The containers and objects around such an item are copied, and keep their types.
    """
    done: dict[int, tuple[Any, Any]] = {}  # It holds the originals, so that no id is used again.

    def visit(item: Any) -> Any:
        if id(item) not in done:
            done[id(item)] = item, item  # Ends a cycle.
            done[id(item)] = item, change(item) if select(item) else _rebuilt(item, visit)
        return done[id(item)][1]

    try:
        return visit(data)
    finally:
        done.clear()  # `visit` refers to itself, and would hold the tensors until a collection.


def _rebuilt(item: Any, visit: Callable[[Any], Any]) -> Any:
    if isinstance(item, DataWrapper):
        return item.from_tensors([visit(tensor) for tensor in item.get_tensors()])
    if isinstance(item, PackedSequence):  # Its sizes stay on the CPU.
        return type(item)(visit(item[0]), item[1], visit(item[2]), visit(item[3]))
    if isinstance(item, list | tuple | set | frozenset):
        parts = [visit(part) for part in item]
        if all(new is old for new, old in zip(parts, item, strict=True)):
            return item
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    if isinstance(item, MutableMapping):
        return _with_entries(item, dict(item.items()), visit, type(item).__setitem__)
    if isinstance(item, _OPAQUE):
        return item
    fields = dict(getattr(item, "__dict__", {}))
    if dataclasses.is_dataclass(item):
        fields |= {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    return _with_entries(item, fields, visit, object.__setattr__)


def _with_entries(
    item: Any, entries: dict[Any, Any], visit: Callable[[Any], Any], store: Callable[..., None]
) -> Any:
    changed = {key: new for key, old in entries.items() if (new := visit(old)) is not old}
    result = copy.copy(item) if changed else item
    for key, new in changed.items():
        store(result, key, new)
    return result


def to_device(data: Any, device: torch.device | str, input_sharding: Any = None) -> Any:
    """`input_sharding` is a ShardingSpec, or a dict with one, or None, for each key of `data`."""
    if isinstance(input_sharding, Mapping):
        if not isinstance(data, MutableMapping):
            raise ValueError(
                f"input_sharding: expected a dict as a batch, got {type(data).__name__}"
            )
        if unknown := [key for key in data if key not in input_sharding]:
            raise KeyError(f"input_sharding has no entry for the batch's {unknown}")
        sent = copy.copy(data)
        sent.update({k: to_device(v, device, input_sharding[k]) for k, v in data.items()})
        return sent

    def send(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.to(device)
        if input_sharding is not None and input_sharding.can_apply(tensor):
            input_sharding.apply(tensor)
        return tensor

    return rewrite(data, torch.is_tensor, send)


def is_on_xla(item: object) -> bool:
    return isinstance(item, torch.Tensor) and item.device.type == "xla"


def to_cpu(data: Any) -> Any:
    """Tensors that are the same view of one storage, as tied weights are, share a copy."""
    copies: dict[object, torch.Tensor] = {}

    def download(tensor: torch.Tensor) -> torch.Tensor:
        # A subclass that wraps other tensors has no address.
        place = tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride()
        view = *place, tensor.dtype, tensor.is_conj(), tensor.is_neg()
        if view not in copies:
            copies[view] = tensor.detach().cpu()
        if isinstance(tensor, torch.nn.Parameter):
            return torch.nn.Parameter(copies[view], tensor.requires_grad)
        return copies[view].detach().requires_grad_(tensor.requires_grad)

    return rewrite(data, is_on_xla, download)
