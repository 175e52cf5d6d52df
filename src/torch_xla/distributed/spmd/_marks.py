"""The calls that tell the partitioner how a tensor is divided."""

import ast
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_pjrt.spmd import manual, mode
from torch_pjrt.spmd import sharding as shardings
from torch_pjrt.spmd.sharding import Sharding
from torch_xla.distributed.spmd._mesh import Mesh, PartitionSpec, given_or_global, sharding_for
from torch_xla.distributed.spmd.xla_sharded_tensor import (
    XLAShardedTensor,
    described,
    unwrap_sharded_tensor,
)

__all__ = [
    "MarkShardingFunction",
    "ShardingSpec",
    "annotate_custom_sharding",
    "clear_sharding",
    "disable_manual_sharding",
    "enable_manual_sharding",
    "mark_sharding",
    "mark_sharding_with_gradients",
    "shard_as",
]


def _checked(call: str, t: torch.Tensor, mesh: Mesh, spec: PartitionSpec) -> Sharding:
    mode.require(call)
    if not isinstance(t, torch.Tensor) or t.device.type != "xla":
        found = f"one on {t.device}" if isinstance(t, torch.Tensor) else type(t).__name__
        raise RuntimeError(f"{call}: expected an xla tensor, got {found}")
    return sharding_for(call, t.dim(), mesh, spec)


def mark_sharding(t: torch.Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> XLAShardedTensor:
    """Divides `t` in place. The mark replaces any other, and lasts through writes."""
    if torch.compiler.is_compiling():
        with torch.no_grad(), torch.autograd._unsafe_preserve_version_counter(t):
            t.copy_(mark_sharding_with_gradients(t, mesh, partition_spec))
        return t  # type: ignore[return-value]
    shardings.mark(t, _checked("mark_sharding", t, mesh, partition_spec))
    return described(XLAShardedTensor(t), mesh, partition_spec)


annotate_custom_sharding = mark_sharding


def mark_sharding_with_gradients(
    t: torch.Tensor, mesh: Mesh, partition_spec: PartitionSpec
) -> torch.Tensor:
    """A marked copy, whose gradient is marked alike."""
    if not torch.compiler.is_compiling():
        _checked("mark_sharding_with_gradients", t, mesh, partition_spec)
    marked: torch.Tensor = torch.ops.xla.dynamo_mark_sharding(
        unwrap_sharded_tensor(t),
        mesh._ids,
        mesh.mesh_shape,
        repr(mesh.axis_names),
        repr(partition_spec),
    )
    return marked


class MarkShardingFunction:
    apply = staticmethod(mark_sharding_with_gradients)


def marked_copy(
    t: torch.Tensor, ids: Sequence[int], shape: Sequence[int], names: str, spec: str
) -> torch.Tensor:
    copy = t.clone()
    if t.device.type == "xla":
        mesh = Mesh(ids, shape, ast.literal_eval(names))
        shardings.mark(copy, _checked("dynamo_mark_sharding", t, mesh, ast.literal_eval(spec)))
    return copy


def clear_sharding(t: torch.Tensor) -> torch.Tensor:
    """Every device will hold the whole of it."""
    shardings.clear(t)
    return unwrap_sharded_tensor(t)


def shard_as(a: Any, b: Any) -> tuple[Any, Any]:
    """Copies of two trees, whose matching leaves are divided alike."""
    (lefts, structure), (rights, other) = pytree.tree_flatten(a), pytree.tree_flatten(b)
    if structure != other:
        raise ValueError(f"shard_as: expected trees of one structure, got {structure} and {other}")
    pairs = [_tied(left, right) for left, right in zip(lefts, rights, strict=True)]
    first, second = (structure.unflatten([pair[side] for pair in pairs]) for side in (0, 1))
    return first, second


def _tied(left: torch.Tensor | None, right: torch.Tensor | None) -> Sequence[torch.Tensor | None]:
    if left is None or right is None:
        return left, right
    if left.shape != right.shape:
        raise ValueError(f"shard_as: expected equal shapes, got {left.shape} and {right.shape}")
    known = [s for s in map(shardings.sharding_of, (left, right)) if s and s.is_tiled]
    if not known:  # Propagation crosses a choice, both ways, if XLA cannot tell its outcome.
        never = torch.tensor(False, device="cpu").to(left.device)
        return right.to(left.dtype).where(never, left), left.to(right.dtype).where(never, right)
    copies = left.clone(), right.clone()
    for copy in copies:
        shardings.mark(copy, known[0])
    return copies


def enable_manual_sharding(
    t: torch.Tensor, partition_spec: PartitionSpec, *, mesh: Mesh | None = None
) -> XLAShardedTensor:
    """Each device's shard of `t`. Nothing may be read until disable_manual_sharding."""
    call = "enable_manual_sharding"
    sharding = _checked(call, t, given_or_global(call, mesh), partition_spec)
    return XLAShardedTensor(manual.enter(unwrap_sharded_tensor(t), sharding))


def disable_manual_sharding(
    t: torch.Tensor,
    partition_spec: PartitionSpec,
    full_shape: Sequence[int],
    *,
    mesh: Mesh | None = None,
) -> XLAShardedTensor:
    call = "disable_manual_sharding"
    sharding = _checked(call, t, given_or_global(call, mesh), partition_spec)
    whole = manual.leave(unwrap_sharded_tensor(t), sharding, full_shape)
    shardings.mark(whole, sharding)
    return XLAShardedTensor(whole)


@dataclasses.dataclass
class ShardingSpec:
    """For a loader's `input_sharding`. It leaves tensors of another rank replicated."""

    mesh: Mesh
    partition_spec: PartitionSpec
    #: The host's batch is its own devices' share, which they must divide.
    minibatch: bool = False

    def __post_init__(self) -> None:
        rank = len(self.partition_spec)
        self._sharding = sharding_for("ShardingSpec", rank, self.mesh, self.partition_spec)
        if self.minibatch and self._sharding.tiles[:1] != [self.mesh.size()]:
            raise ValueError(
                f"minibatch: expected axis 0 spread over all devices, got {self.partition_spec}"
            )

    def can_apply(self, t: torch.Tensor) -> bool:
        return t.dim() == len(self.partition_spec)

    def xla_spec(self, t: torch.Tensor) -> Sharding | None:
        return self._sharding if self.can_apply(t) else None

    def apply(self, t: torch.Tensor) -> None:
        if self.minibatch and len(t) % self.mesh.size():
            raise RuntimeError(
                f"minibatch: expected a batch that {self.mesh.size()} devices divide, got {len(t)}"
            )
        mark_sharding(t, self.mesh, self.partition_spec)
