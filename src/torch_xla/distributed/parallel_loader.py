"""Loaders that upload batches in the background, and sync between them so the loop need not."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from torch_pjrt import device_module
from torch_xla import _nested, _steps
from torch_xla.distributed._prefetch import Prefetcher


class ParallelLoader:
    """One pass over `cpu_loader`, up to `device_prefetch_size` batches ahead.

    One thread loads and uploads, which keeps the order, so the other two sizes have no effect.
    """

    def __init__(
        self,
        cpu_loader: Iterable[Any],
        devices: Sequence[torch.device | str],
        batchdim: int = 0,
        batches_per_execution: int = 1,
        loader_prefetch_size: int = 16,
        device_prefetch_size: int = 8,
        host_to_device_transfer_threads: int = 1,
        input_sharding: object = None,
    ) -> None:
        if len(devices) != 1:
            raise ValueError(f"a loader serves one device, but got {list(devices)}")
        # Named in full, since the loader's thread has a current device of its own.
        device = torch.device(torch.device(devices[0]).type, device_module.index_of(devices[0]))
        if min(batches_per_execution, device_prefetch_size) < 1:
            raise ValueError(
                "batches_per_execution and device_prefetch_size must be at least 1, "
                f"got {batches_per_execution} and {device_prefetch_size}"
            )
        self._cpu_loader, self._device = cpu_loader, device
        self._batches_per_execution = batches_per_execution
        batches = (_nested.to_device(batch, device, input_sharding) for batch in cpu_loader)
        # Accelerate's loaders tell the loop which batch is the last, so they must not run ahead.
        is_watched = hasattr(cpu_loader, "gradient_state")
        self._batches = batches if is_watched else Prefetcher(batches, device_prefetch_size)
        weakref.finalize(self, self._batches.close)  # For a loop that breaks off.

    def per_device_loader(self, device: torch.device | str) -> "PerDeviceLoader":
        if torch.device(torch.device(device).type, device_module.index_of(device)) != self._device:
            raise ValueError(f"expected the loader's device, {self._device}, got {device}")
        return PerDeviceLoader(self)

    def per_device_samples(self) -> int:
        return len(self._cpu_loader)  # type: ignore[arg-type]

    def close(self) -> None:
        self._batches.close()


class PerDeviceLoader:
    def __init__(self, loader: ParallelLoader) -> None:
        self._loader, self._given = loader, 0

    def __len__(self) -> int:
        return self._loader.per_device_samples()

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        is_due = self._given % self._loader._batches_per_execution == 0
        if is_due:
            _steps.end_batch()
        self._given += 1
        try:
            return next(self._loader._batches)
        except StopIteration:
            if not is_due:
                _steps.end_batch()
            raise

    next = __next__


class MpDeviceLoader:
    """A ParallelLoader for each pass. Libraries subclass it, and use its attributes."""

    def __init__(self, loader: Iterable[Any], device: torch.device | str, **kwargs: Any) -> None:
        self._loader = loader
        self._device = device
        self._parallel_loader_kwargs = kwargs

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        loader = ParallelLoader(self._loader, [self._device], **self._parallel_loader_kwargs)
        return loader.per_device_loader(self._device)
