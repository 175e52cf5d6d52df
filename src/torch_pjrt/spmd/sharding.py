"""How a tensor is divided among the devices, and the marks that ask for it."""

import dataclasses
import math
from collections.abc import Sequence

import torch

from torch_pjrt import _C, device_module


@dataclasses.dataclass(frozen=True)
class Sharding:
    #: For each axis, the tile of it that each device holds. It is empty for an axis that is whole.
    splits: tuple[tuple[int, ...], ...]

    @staticmethod
    def replicated(rank: int) -> "Sharding":
        return Sharding(((),) * rank)

    @property
    def tiles(self) -> list[int]:
        return [max(split, default=0) + 1 for split in self.splits]

    @property
    def is_tiled(self) -> bool:
        return math.prod(self.tiles) > 1

    def tile_of(self, device: int) -> tuple[int, ...]:
        return tuple(split[device] if split else 0 for split in self.splits)

    def replica_ids(self) -> tuple[int, ...]:
        """Each device's place among those that hold the same tile."""
        held = [self.tile_of(device) for device in range(device_module.device_count())]
        return tuple(held[:device].count(tile) for device, tile in enumerate(held))

    def shard_shape(self, shape: Sequence[int]) -> torch.Size:
        """With the padding, which makes every shard as large as the first."""
        return torch.Size(-(-size // tiles) for size, tiles in zip(shape, self.tiles, strict=True))

    def indices(self, shape: Sequence[int], device: int) -> tuple[slice, ...]:
        axes = zip(shape, self.shard_shape(shape), self.tile_of(device), strict=True)
        return tuple(
            slice(min(tile * length, size), min((tile + 1) * length, size), 1)
            for size, length, tile in axes
        )


def corner(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def extent(indices: Sequence[slice]) -> torch.Size:
    return torch.Size(each.stop - each.start for each in indices)


def sharding_of(tensor: torch.Tensor) -> Sharding | None:
    """Its mark, or else how it was computed. Nothing while it is unmarked and pending."""
    found = _C.sharding_of(tensor)
    return found and Sharding(tuple(map(tuple, found[1])))


def computed_sharding_of(tensor: torch.Tensor) -> Sharding:
    if _C.state_of(tensor) == "pending":
        _C.sync(False, "a tensor's shards were asked for")
    return sharding_of(tensor) or Sharding.replicated(tensor.dim())


def mark(tensor: torch.Tensor, sharding: Sharding) -> None:
    """In place, and unseen by autograd. A leaf's gradient will be divided alike."""
    _C.mark(tensor, sharding.splits, True)
    divide_gradients(tensor)


def clear(tensor: torch.Tensor) -> None:
    _C.mark(tensor, Sharding.replicated(tensor.dim()).splits, False)


def divide_gradients(tensor: torch.Tensor) -> None:
    """XLA would replicate a gradient that leaves its program without meeting its parameter."""
    hooks = tensor._post_accumulate_grad_hooks or {}
    if tensor.is_leaf and tensor.requires_grad and _mark_gradient not in hooks.values():
        tensor.register_post_accumulate_grad_hook(_mark_gradient)


def _mark_gradient(leaf: torch.Tensor) -> None:
    gradient = leaf.grad
    is_dense = (
        gradient is not None and gradient.device.type == "xla" and gradient.layout == torch.strided
    )
    if gradient is not None and is_dense and (sharding := sharding_of(leaf)):
        _C.mark(gradient, sharding.splits, True)


def shards_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """A copy on the CPU of what each device holds, without the padding."""
    sharding, devices = computed_sharding_of(tensor), range(device_module.device_count())
    tensor = tensor.detach().as_subclass(torch.Tensor)
    if not sharding.is_tiled:
        return [tensor.cpu() for _ in devices]
    return [
        shard[corner(extent(sharding.indices(tensor.shape, device)))]
        for device, shard in zip(devices, _C.shards_of(tensor), strict=True)
    ]


def join(shards: Sequence[torch.Tensor], sharding: Sharding, shape: Sequence[int]) -> torch.Tensor:
    """The whole, on the CPU, from a padded shard for each device."""
    count, wanted = device_module.device_count(), sharding.shard_shape(shape)
    if len(shards) != count or any(shard.shape != wanted for shard in shards):
        raise RuntimeError(
            f"expected {count} padded shards of shape {list(wanted)}, "
            f"got {[list(shard.shape) for shard in shards]}"
        )
    whole = torch.empty(shape, dtype=shards[0].dtype, device="cpu")
    for device, shard in enumerate(shards):
        indices = sharding.indices(shape, device)
        whole[indices] = shard.detach()[corner(extent(indices))]
    return whole


def overwrite(tensor: torch.Tensor, whole: torch.Tensor) -> None:
    """Each device is sent only the shard that it has now."""
    if (sharding := computed_sharding_of(tensor)).is_tiled:
        _C.mark(tensor, sharding.splits, True)
    tensor.detach().copy_(whole)
