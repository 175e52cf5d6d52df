"""Manual regions, in which a tensor has a shard's shape and each device computes by itself."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_pjrt import _C, device_module
from torch_pjrt.spmd.sharding import Sharding, corner

_REDUCTIONS: dict[str, Callable[[torch.Tensor, int], torch.Tensor]] = {
    "sum": torch.sum,
    "mul": torch.prod,
    "min": torch.amin,
    "max": torch.amax,
    "and": torch.all,
    "or": torch.any,
}


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, whole: torch.Tensor, sharding: Sharding) -> torch.Tensor:
        context.sharding = sharding
        return _C.cross_manual_boundary(whole, sharding.splits, True)

    @staticmethod
    def backward(context: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        """Each replica has a share of the gradient."""
        by_replica = Sharding((context.sharding.replica_ids(), *context.sharding.splits))
        return leave(grad[None], by_replica).sum(0), None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, shard: torch.Tensor, sharding: Sharding) -> torch.Tensor:
        context.sharding = sharding
        return _C.cross_manual_boundary(shard, sharding.splits, False)

    @staticmethod
    def backward(context: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        replicas = max(context.sharding.replica_ids()) + 1
        return enter(grad, context.sharding) / replicas, None


def enter(whole: torch.Tensor, sharding: Sharding) -> torch.Tensor:
    """Shards that would be short are padded with zeros."""
    axes = zip(whole.shape, sharding.tiles, strict=True)
    padding = [side for size, tiles in reversed(list(axes)) for side in (0, -size % tiles)]
    padded = torch.nn.functional.pad(whole, padding) if any(padding) else whole
    return _Enter.apply(padded, sharding)  # type: ignore[no-any-return]


def leave(
    shard: torch.Tensor, sharding: Sharding, shape: Sequence[int] | None = None
) -> torch.Tensor:
    if shape is not None and (wanted := sharding.shard_shape(shape)) != shard.shape:
        raise ValueError(
            f"disable_manual_sharding: expected a shard of shape {list(wanted)} for a whole of "
            f"{list(shape)}, got {list(shard.shape)}"
        )
    padded: torch.Tensor = _Leave.apply(shard, sharding)
    return (
        padded if shape is None or padded.shape == tuple(shape) else padded[corner(shape)].clone()
    )


def reduce(
    kind: str,
    shard: torch.Tensor,
    scale: float,
    groups: Sequence[Sequence[int]],
    scattered_axis: int | None = None,
) -> torch.Tensor:
    """An all-reduce or a reduce-scatter, which the partitioner makes of a reduction outside."""
    devices = range(device_module.device_count())
    groups = groups or [devices]
    if kind not in _REDUCTIONS:
        raise ValueError(f"expected a reduce type in {list(_REDUCTIONS)}, got {kind!r}")
    places = {device: (g, i) for g, group in enumerate(groups) for i, device in enumerate(group)}
    if sorted(places) != list(devices) or {len(g) * len(groups) for g in groups} != {len(devices)}:
        raise ValueError(f"expected equal groups with each of {len(devices)} devices, got {groups}")
    by_group, by_member = zip(*(places[device] for device in devices), strict=True)
    splits = list(Sharding.replicated(shard.dim()).splits)
    stacked = leave(shard[None, None], Sharding((by_group, by_member, *splits)))
    reduced = _REDUCTIONS[kind](stacked, 1)
    if scattered_axis is not None:
        splits[scattered_axis] = by_member
    scaled = reduced if scale == 1 else reduced * scale
    return enter(scaled.to(shard.dtype), Sharding((by_group, *splits)))[0]
