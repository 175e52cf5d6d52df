"""Walks batches and checkpoints, whose containers are too varied for torch's pytrees."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import torch


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], data: Any) -> Any:
    """A copy of `data`, with containers of the same types, and each tensor changed."""
    if isinstance(data, torch.Tensor):
        return change(data)
    if isinstance(data, torch.nn.utils.rnn.PackedSequence):  # Its sizes stay on the CPU.
        return type(data)(change(data[0]), data[1], *map_tensors(change, tuple(data[2:])))
    if isinstance(data, list | tuple):
        items = [map_tensors(change, item) for item in data]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    if isinstance(data, MutableMapping):
        mapping = copy.copy(data)
        for key, value in data.items():
            mapping[key] = map_tensors(change, value)
        return mapping
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        record = copy.copy(data)
        for field in dataclasses.fields(data):
            object.__setattr__(record, field.name, map_tensors(change, getattr(data, field.name)))
        return record
    return data
