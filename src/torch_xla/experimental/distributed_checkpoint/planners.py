"""Planners that move shards between files and devices, so that no device holds a whole tensor."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadPlan,
    ReadItem,
    SavePlan,
    WriteItem,
    WriteItemType,
)

from torch_pjrt.spmd import sharding as shardings
from torch_xla import _nested


def _is_plain(value: object) -> bool:
    """DTensors, which make their own plans, are left to the default planners."""
    return _nested.is_on_xla(value) and not hasattr(value, "__create_write_items__")


class SPMDSavePlanner(DefaultSavePlanner):
    """Writes each distinct shard once, without its padding."""

    def create_local_plan(self) -> SavePlan:
        plan = super().create_local_plan()
        self._shards: dict[str, dict[int, torch.Tensor]] = {}
        self._devices: dict[MetadataIndex, int] = {}
        items = [shard for item in plan.items for shard in self._divided(item)]
        self.plan = dataclasses.replace(plan, items=items)
        return self.plan

    def _divided(self, item: WriteItem) -> Iterator[WriteItem]:
        tensor = self.state_dict[item.index.fqn]
        sharding = shardings.computed_sharding_of(tensor) if _is_plain(tensor) else None
        if sharding is None or not sharding.is_tiled or item.tensor_data is None:
            yield item
            return
        for device, replica_id in enumerate(sharding.replica_ids()):
            indices = sharding.indices(tensor.shape, device)
            offsets = torch.Size(each.start for each in indices)
            chunk = ChunkStorageMetadata(offsets, shardings.extent(indices))
            if replica_id == 0 and chunk.sizes.numel() > 0:
                index = MetadataIndex(item.index.fqn, offsets)
                self._devices[index] = device
                data = dataclasses.replace(item.tensor_data, chunk=chunk)
                yield WriteItem(index, WriteItemType.SHARD, tensor_data=data)

    def lookup_object(self, index: MetadataIndex) -> Any:
        if (device := self._devices.get(index)) is None:
            return super().lookup_object(index)
        if device not in self._shards.get(index.fqn, ()):
            self._shards = {
                index.fqn: dict(enumerate(shardings.shards_of(self.state_dict[index.fqn])))
            }
        return self._shards[index.fqn].pop(device).contiguous()


def _add_optimizer_state(state_dict: dict[str, Any], metadata: Metadata) -> None:
    """They are on the CPU, from where `load_state_dict` sends them to their parameters' devices."""
    unprimed: dict[tuple[Any, ...], Any] = {}

    def find(tree: Any, path: tuple[Any, ...]) -> None:
        if isinstance(tree, dict) and "param_groups" in tree and tree.get("state") == {}:
            unprimed[*path, "state"] = tree["state"]
        elif isinstance(tree, dict | list):
            for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
                find(child, (*path, key))

    find(state_dict, ())
    for name, path in (metadata.planner_data or {}).items():
        if (state := unprimed.get(tuple(path[:-2]))) is not None:
            saved, (parameter, kind) = metadata.state_dict_metadata[name], path[-2:]
            place = None
            if isinstance(saved, TensorStorageMetadata):
                place = torch.empty(saved.size, dtype=saved.properties.dtype, device="cpu")
            state.setdefault(int(parameter) if parameter.isdecimal() else parameter, {})[kind] = (
                place
            )


class SPMDLoadPlanner(DefaultLoadPlanner):
    """Loads in place, into the sharding that each tensor has now."""

    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        metadata: Metadata | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """An optimizer that has never stepped gets places for the state that was saved."""
        if metadata is not None:
            _add_optimizer_state(state_dict, metadata)
        super().set_up_planner(state_dict, metadata, *args, **kwargs)

    def finish_plan(self, new_plan: LoadPlan) -> LoadPlan:
        names = (item.dest_index.fqn for item in new_plan.items)
        self._unread = collections.Counter(n for n in names if _is_plain(self.state_dict[n]))
        self._on_host: dict[str, torch.Tensor] = {}
        return super().finish_plan(new_plan)

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        if index.fqn not in self._unread:
            return super().lookup_tensor(index)
        if index.fqn not in self._on_host:
            target = self.state_dict[index.fqn]
            self._on_host[index.fqn] = torch.empty(target.shape, dtype=target.dtype, device="cpu")
        return self._on_host[index.fqn]

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        if (name := read_item.dest_index.fqn) in self._unread:
            self._unread[name] -= 1
            if self._unread[name] == 0:
                shardings.overwrite(self.state_dict[name], self._on_host.pop(name))
