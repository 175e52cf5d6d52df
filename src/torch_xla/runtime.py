"""Ranks and devices. Each process has one device, so they are counted alike."""

import os
from typing import Any, NoReturn

import torch

from torch_pjrt import _C, device_module, disk_cache, plugin, ranks
from torch_xla import _replication, _unbuilt
from torch_xla.experimental import plugins


def device_type() -> str | None:
    """Does not start the runtime."""
    name = plugin.device_type()
    return name and name.partition("_")[0]


def set_device_type(pjrt_device: str) -> None:
    if _C.is_running() and pjrt_device.upper() != plugin.device_type():
        raise RuntimeError(
            f"the device type cannot become {pjrt_device}: the runtime has started on "
            f"{plugin.device_type()}"
        )
    os.environ["PJRT_DEVICE"] = pjrt_device
    plugins.use_dynamic_plugins()


def using_pjrt() -> bool:
    return True


def world_size() -> int:
    return len(_replication.replicas())


def global_ordinal() -> int:
    return ranks.rank()


def local_ordinal() -> int:
    return ranks.local_rank()


def process_count() -> int:
    return ranks.world_size()


def local_process_count() -> int:
    return ranks.local_world_size()


def addressable_device_count() -> int:
    return 1


def host_index() -> int:
    return plugins._registered.get(plugin.device_type() or "", plugins.DevicePlugin()).host_index()


process_index = global_ordinal
global_device_count = global_runtime_device_count = process_count
local_device_count = local_process_count
addressable_runtime_device_count = addressable_device_count


def runtime_device_attributes(device: str) -> dict[str, Any]:
    """`device` is "xla:0", or its real name."""
    if str(device) != f"{device_type()}:{global_ordinal()}":
        device_module.set_device(device)
    return dict(_C.device_description()["attributes"])


def global_runtime_device_attributes() -> list[dict[str, Any]]:
    """Every rank's device is taken to be like this one's."""
    attributes = runtime_device_attributes("xla:0")
    return [attributes | {"name": f"{device_type()}:{rank}"} for rank in range(process_count())]


def use_spmd(auto: bool = False) -> NoReturn:
    raise NotImplementedError(f"use_spmd: {_unbuilt.SPMD}")


def is_spmd() -> bool:
    return False


def initialize_cache(path: str | os.PathLike[str], readonly: bool = False) -> None:
    """Keeps compiled programs in a folder, for later runs. The ranks launched later use it too."""
    if get_num_cached_compilation_graph():
        raise AssertionError("initialize_cache must be called before the first program is compiled")
    os.environ["XLA_PERSISTENT_CACHE_PATH"] = disk_cache.usable_folder(path, readonly)
    os.environ["XLA_PERSISTENT_CACHE_READ_ONLY"] = str(int(readonly))
    if _C.is_running():
        _C.set_disk_cache(disk_cache.choose(_C.device_description()["library_path"]))


def get_num_cached_compilation_graph() -> int:
    return _C.cached_program_count()


def is_bf16_supported() -> bool:
    try:
        torch.zeros(1, dtype=torch.bfloat16, device="cpu").to("xla")
    except TypeError:
        return False
    return True


def get_master_ip() -> NoReturn:
    raise RuntimeError(
        f"get_master_ip: only TPU and NEURON hosts can be discovered, not {device_type()}; "
        "read MASTER_ADDR instead"
    )
