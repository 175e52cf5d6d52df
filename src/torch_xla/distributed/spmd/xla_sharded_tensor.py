"""A tensor that shows its shards."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.overrides import get_default_nowrap_functions
from torch.utils._pytree import tree_map_only

from torch_pjrt.spmd import sharding as shardings
from torch_xla import _XLAC, runtime
from torch_xla.distributed.spmd._mesh import Mesh, PartitionSpec

__all__ = [
    "ShardingType",
    "XLAShard",
    "XLAShardedTensor",
    "unwrap_sharded_tensor",
    "wrap_as_sharded_tensor",
    "wrap_if_sharded",
]


class ShardingType(enum.IntEnum):
    REPLICATED = 0
    MAXIMAL = 1
    TUPLE = 2
    TILED = 3
    MANUAL = 4
    PARTIAL = 5
    UNKNOWN = 6


@dataclasses.dataclass
class XLAShard:
    #: A copy on the CPU, padded with zeros to the size of the first shard.
    data: torch.Tensor
    #: Its place in the whole.
    indices: list[slice] | EllipsisType
    shard_device: str
    #: Its place among the shards that have the same indices.
    replica_id: int

    @property
    def unpadded_data(self) -> torch.Tensor:
        if isinstance(self.indices, EllipsisType):
            return self.data
        return self.data[shardings.corner(shardings.extent(self.indices))]

    @unpadded_data.setter
    def unpadded_data(self, values: torch.Tensor) -> None:
        self.unpadded_data.copy_(values)


class XLAShardedTensor(torch.Tensor):
    """An alias of `global_tensor`, through which gradients flow to it."""

    mesh_shape: Sequence[int] | None = None
    partition_spec: PartitionSpec | None = None
    _axis_names: Sequence[str] | None = None
    _original: torch.Tensor | None = None

    def __new__(
        cls,
        elem: torch.Tensor,
        mesh_shape: Sequence[int] | None = None,
        partition_spec: PartitionSpec | None = None,
        *,
        requires_grad: bool | None = None,
    ) -> "XLAShardedTensor":
        elem = unwrap_sharded_tensor(elem)
        if requires_grad is not None and requires_grad != elem.requires_grad:
            elem = elem.detach().requires_grad_(requires_grad)
        wrapper = elem.as_subclass(cls)
        wrapper._original = elem
        wrapper.mesh_shape, wrapper.partition_spec = mesh_shape, partition_spec
        return wrapper

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        def wrap(tensor: torch.Tensor) -> torch.Tensor:
            is_plain = type(tensor) is torch.Tensor and not any(tensor is each for each in args)
            return tensor.as_subclass(cls) if is_plain and tensor.device.type == "xla" else tensor

        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
            if func is torch.Tensor.requires_grad_:  # It is how nn.Parameter makes one.
                shardings.divide_gradients(result)
            if func in get_default_nowrap_functions() or isinstance(result, torch.Size):
                return result
            return tree_map_only(torch.Tensor, wrap, result)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"XLAShardedTensor({self.global_tensor})"

    @property
    def global_tensor(self) -> torch.Tensor:
        if self._original is not None and self._original.requires_grad == self.requires_grad:
            return self._original
        return self.as_subclass(torch.Tensor)

    @property
    def sharding_spec(self) -> str:
        return _XLAC._get_xla_sharding_spec(self.global_tensor)

    @property
    def sharding_type(self) -> ShardingType:
        return ShardingType(_XLAC._get_xla_sharding_type(self.global_tensor) or 0)

    @property
    def local_shards(self) -> list[XLAShard]:
        sharding = shardings.computed_sharding_of(self.global_tensor)
        shards = []
        held = zip(shardings.shards_of(self.global_tensor), sharding.replica_ids(), strict=True)
        for device, (values, replica_id) in enumerate(held):
            shard = XLAShard(
                values.new_zeros(sharding.shard_shape(self.shape)),
                list(sharding.indices(self.shape, device)) if sharding.is_tiled else ...,
                f"{runtime.device_type()}:{device}",
                replica_id,
            )
            shard.unpadded_data = values
            shards.append(shard)
        return shards

    def load_local_shards_(self, shards: Sequence[XLAShard]) -> None:
        sharding = shardings.computed_sharding_of(self.global_tensor)
        if not sharding.is_tiled:
            raise RuntimeError(
                "load_local_shards_: expected a divided tensor, got a replicated one"
            )
        ordered = sorted(shards, key=lambda shard: int(shard.shard_device.rpartition(":")[2]))
        if len({shard.shard_device for shard in shards}) != len(shards):
            raise RuntimeError("load_local_shards_: expected one shard for each device")
        whole = shardings.join([shard.data for shard in ordered], sharding, self.shape)
        shardings.overwrite(self.global_tensor, whole)

    def to_local(self) -> torch.Tensor:
        """The whole, since this process has all the devices."""
        return self.global_tensor

    @property
    def placements(self) -> tuple[Placement, ...]:
        if self.mesh_shape is None or self.partition_spec is None:
            raise ValueError("placements: expected a tensor that mark_sharding returned")
        placements: list[Placement] = [Replicate()] * len(self.mesh_shape)
        names = list(self._axis_names or ())
        for dim, entry in enumerate(self.partition_spec):
            axes: Sequence[Any] = entry if isinstance(entry, tuple | list) else [entry]
            for axis in axes:
                if axis is not None:
                    placements[names.index(axis) if isinstance(axis, str) else axis] = Shard(dim)
        return tuple(placements)

    def redistribute(
        self, device_mesh: Mesh, placements: Sequence[Placement], *, async_op: bool = False
    ) -> "XLAShardedTensor":
        """In place, unless `async_op`."""
        if len(placements) != len(device_mesh.mesh_shape):
            raise ValueError(
                f"redistribute: expected {len(device_mesh.mesh_shape)} placements, got {placements}"
            )
        spec = partition_spec_of(self, placements)
        tensor = self.global_tensor.clone() if async_op else self.global_tensor
        shardings.mark(tensor, device_mesh.get_op_sharding(spec))
        return described(XLAShardedTensor(tensor) if async_op else self, device_mesh, spec)


def described(wrapper: XLAShardedTensor, mesh: Mesh, spec: PartitionSpec) -> XLAShardedTensor:
    wrapper.mesh_shape, wrapper._axis_names = mesh.mesh_shape, mesh.axis_names
    wrapper.partition_spec = spec
    return wrapper


def partition_spec_of(tensor: torch.Tensor, placements: Sequence[Placement]) -> PartitionSpec:
    entries: list[list[int]] = [[] for _ in tensor.shape]
    for axis, placement in enumerate(placements):
        if isinstance(placement, Partial):
            raise NotImplementedError("SPMD has no Partial placement: XLA places the reductions")
        if isinstance(placement, Shard):
            if not -tensor.dim() <= placement.dim < tensor.dim():
                raise IndexError(f"expected an axis below {tensor.dim()}, got {placement!r}")
            entries[placement.dim].append(axis)
    return tuple(each[0] if len(each) == 1 else tuple(each) or None for each in entries)


def wrap_as_sharded_tensor(
    t: torch.Tensor,
    mesh_shape: Sequence[int] | None = None,
    partition_spec: PartitionSpec | None = None,
) -> XLAShardedTensor:
    if isinstance(t, XLAShardedTensor) and mesh_shape is None:
        return t
    return XLAShardedTensor(t, mesh_shape, partition_spec)


def unwrap_sharded_tensor(t: torch.Tensor) -> torch.Tensor:
    return t.global_tensor if isinstance(t, XLAShardedTensor) else t


def wrap_if_sharded(x: Any) -> Any:
    is_sharded = (
        isinstance(x, torch.Tensor)
        and x.device.type == "xla"
        and shardings.sharding_of(x) is not None
    )
    return wrap_as_sharded_tensor(x) if is_sharded else x
