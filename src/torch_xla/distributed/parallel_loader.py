from collections.abc import Iterable, Iterator
from typing import Any

import torch

import torch_xla
from torch_xla import _nested


class MpDeviceLoader:
    """Moves each batch to the device, and syncs between batches, so the loop need not."""

    def __init__(self, loader: Iterable[Any], device: torch.device | str, **kwargs: Any) -> None:
        if kwargs.get("batches_per_execution", 1) < 1:
            raise ValueError(
                f"batches_per_execution must be at least 1, got {kwargs['batches_per_execution']}"
            )
        self._loader = loader
        self._device = device
        self._parallel_loader_kwargs = kwargs

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        batches_per_execution = self._parallel_loader_kwargs.get("batches_per_execution", 1)
        for index, batch in enumerate(self._loader):
            if index % batches_per_execution == 0:
                torch_xla.sync()
            yield _nested.map_tensors(lambda tensor: tensor.to(self._device), batch)
        torch_xla.sync()
