"""Process groups for the adapters, since PyTorch/XLA's scripts need not make any."""

from collections.abc import Sequence

import torch.distributed as dist

Groups = Sequence[Sequence[int]] | None

_made: dict[object, dist.ProcessGroup] = {}


def own_group(groups: Groups) -> dist.ProcessGroup:
    """This rank's among `groups`, or all ranks. Every rank must call it."""
    if not dist.is_initialized():
        dist.init_process_group("xla", init_method="xla://")
    world = dist.distributed_c10d._get_default_group()
    if groups is None and "xla:xla" in dist.get_backend_config():
        return world
    groups = groups or [range(world.size())]
    if sorted(rank for group in groups for rank in group) != list(range(world.size())):
        raise ValueError(f"expected groups with each of {world.size()} ranks once, got {groups}")
    key = world, tuple(map(tuple, groups))
    if key not in _made:
        _made[key], _ = dist.new_subgroups_by_enumeration(list(map(list, groups)), backend="xla")
    return _made[key]
