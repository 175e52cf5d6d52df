"""Meshes of devices, and the partition specs that lay tensors over them."""

import ast
import collections
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from torch_pjrt.spmd.sharding import Sharding
from torch_xla import runtime

__all__ = [
    "HybridMesh",
    "Mesh",
    "PartitionSpec",
    "get_1d_mesh",
    "get_global_mesh",
    "set_global_mesh",
]

Axis = int | str
#: For each axis of a tensor, the mesh's axes that divide it, the major one first.
PartitionSpec = Sequence[Axis | Sequence[Axis] | None]

_global_mesh: "Mesh | None" = None


class Mesh:
    """All the devices, laid out row-major. Mistakes raise AssertionError, as in PyTorch/XLA."""

    def __init__(
        self,
        device_ids: Iterable[int],
        mesh_shape: Sequence[int],
        axis_names: Sequence[str] | None = None,
    ) -> None:
        self.device_ids = np.array(list(device_ids)).ravel()
        self.mesh_shape = tuple(map(int, mesh_shape))
        self.axis_names = None if axis_names is None else tuple(axis_names)
        self._ids: tuple[int, ...] = tuple(self.device_ids.tolist())  # Constants to Dynamo.
        count = runtime.global_runtime_device_count()
        if sorted(self._ids) != list(range(count)):
            raise AssertionError(
                f"Mesh: expected each of the {count} devices' ids once, got {list(self._ids)}"
            )
        if math.prod(self.mesh_shape) != count or min(self.mesh_shape, default=0) < 1:
            raise AssertionError(f"Mesh: expected a shape of {count} devices, got {mesh_shape}")
        names = self.axis_names
        if names is not None and not len(set(names)) == len(names) == len(self.mesh_shape):
            raise AssertionError(
                f"Mesh: expected {len(self.mesh_shape)} distinct axis names, got {names}"
            )

    def size(self) -> int:
        return len(self._ids)

    def shape(self) -> collections.OrderedDict[Axis, int]:
        names: Sequence[Axis] = self.axis_names or range(len(self.mesh_shape))
        return collections.OrderedDict(zip(names, self.mesh_shape, strict=True))

    def get_logical_mesh(self) -> np.ndarray[Any, Any]:
        return self.device_ids.reshape(self.mesh_shape)

    def get_axis_name_idx(self, name: str) -> int | None:
        names = self.axis_names or ()
        return names.index(name) if name in names else None

    def get_op_sharding(self, partition_spec: PartitionSpec) -> Sharding:
        axes = tuple(map(self._axes_of, partition_spec))
        used = [axis for entry in axes for axis in entry]
        if len(set(used)) != len(used):
            raise AssertionError(f"expected each axis of the mesh once, got {partition_spec}")
        return _sharding(self._ids, self.mesh_shape, axes)

    def get_jax_mesh(self) -> Any:
        import jax

        names = self.axis_names or tuple(map(str, range(len(self.mesh_shape))))
        return jax.sharding.Mesh(np.array(jax.devices())[self.get_logical_mesh()], names)

    def _axes_of(self, entry: object) -> tuple[int, ...]:
        if entry is None:
            return ()
        return tuple(map(self._index_of, entry if isinstance(entry, tuple | list) else [entry]))

    def _index_of(self, axis: object) -> int:
        if isinstance(axis, int | np.integer):
            if not 0 <= axis < (rank := len(self.mesh_shape)):
                raise AssertionError(f"expected an axis of the mesh, below {rank}, got {axis}")
            return int(axis)
        if not isinstance(axis, str) or (index := self.get_axis_name_idx(axis)) is None:
            raise ValueError(f"expected an index or a name in {self.axis_names}, got {axis!r}")
        return index

    def __str__(self) -> str:
        shape, names = self.mesh_shape, self.axis_names
        return str({"device_ids": list(self._ids), "mesh_shape": shape, "axis_names": names})

    @classmethod
    def from_str(cls, mesh_str: str) -> "Mesh | None":
        try:
            return Mesh(**ast.literal_eval(mesh_str))
        except (SyntaxError, TypeError, ValueError):
            return None


@functools.cache
def _sharding(
    ids: tuple[int, ...], shape: tuple[int, ...], axes: tuple[tuple[int, ...], ...]
) -> Sharding:
    places = np.unravel_index(np.argsort(ids), shape)

    def split(entry: tuple[int, ...]) -> tuple[int, ...]:
        sizes = [shape[axis] for axis in entry]
        if math.prod(sizes) == 1:
            return ()
        return tuple(np.ravel_multi_index([places[axis] for axis in entry], sizes).tolist())

    return Sharding(tuple(map(split, axes)))


class HybridMesh(Mesh):
    """Slices lie along `dcn_mesh_shape`. Within each, devices follow their coordinates."""

    def __init__(
        self,
        *,
        ici_mesh_shape: Sequence[int],
        dcn_mesh_shape: Sequence[int] | None = None,
        axis_names: Sequence[str] | None = None,
    ) -> None:
        inner, outer = tuple(ici_mesh_shape), tuple(dcn_mesh_shape or [1] * len(ici_mesh_shape))
        devices = runtime.global_runtime_device_attributes()
        slices = [device.get("slice_index", 0) for device in devices]
        count = len(set(slices))
        fits = (math.prod(outer), count * math.prod(inner)) == (count, len(devices))
        if len(inner) != len(outer) or not fits:
            raise ValueError(
                f"HybridMesh: expected shapes of one rank for {count} slices and {len(devices)} "
                f"devices, got {outer} of {inner}"
            )
        ids = sorted(range(len(devices)), key=lambda i: (slices[i], *devices[i].get("coords", ())))
        by_turns = np.arange(2 * len(inner)).reshape(2, -1).T.ravel()
        laid_out = np.reshape(ids, outer + inner).transpose(by_turns)
        super().__init__(laid_out.ravel(), np.multiply(outer, inner).tolist(), axis_names)
        self.ici_mesh_shape, self.dcn_mesh_shape = inner, outer


def get_1d_mesh(axis_name: str | None = None) -> Mesh:
    count = runtime.global_runtime_device_count()
    return Mesh(range(count), (count,), None if axis_name is None else (axis_name,))


def set_global_mesh(mesh: Mesh | None) -> None:
    global _global_mesh
    _global_mesh = mesh


def get_global_mesh() -> Mesh | None:
    return _global_mesh


def given_or_global(call: str, mesh: Mesh | None) -> Mesh:
    if (found := mesh or _global_mesh) is None:
        raise ValueError(f"{call}: expected a mesh, or a call of set_global_mesh before it")
    return found


def sharding_for(call: str, rank: int, mesh: Mesh, partition_spec: PartitionSpec) -> Sharding:
    if not isinstance(mesh, Mesh) or not isinstance(partition_spec, tuple | list):
        raise TypeError(
            f"{call}: expected a Mesh and a tuple, "
            f"got {type(mesh).__name__} and {type(partition_spec).__name__}"
        )
    if len(partition_spec) != rank:
        raise AssertionError(
            f"{call}: expected a partition spec with an entry for each of {rank} axes, "
            f"got {partition_spec}"
        )
    return mesh.get_op_sharding(partition_spec)
