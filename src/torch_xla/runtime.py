"""Ranks and devices. Each process has one device, so they are counted alike."""

from torch_pjrt import plugin, ranks


def device_type() -> str:
    return plugin.device_type()


def world_size() -> int:
    return ranks.world_size()


def global_ordinal() -> int:
    return ranks.rank()


def local_ordinal() -> int:
    return ranks.local_rank()


def local_process_count() -> int:
    return ranks.local_world_size()


def addressable_device_count() -> int:
    return 1


def host_index() -> int:
    return ranks.rank() // ranks.local_world_size()


process_index = global_ordinal
process_count = global_device_count = global_runtime_device_count = world_size
local_device_count = local_process_count
addressable_runtime_device_count = addressable_device_count
