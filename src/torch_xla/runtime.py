"""Ranks, processes and devices."""

import os
from typing import Any, NoReturn

import torch

from torch_pjrt import _C, device_module, plugin, ranks
from torch_pjrt.compile import disk_cache
from torch_pjrt.spmd import mode
from torch_xla import _replication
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


def process_index() -> int:
    return ranks.place().index


def process_count() -> int:
    return ranks.place().count


def local_process_count() -> int:
    return ranks.place().local_count


def addressable_device_count() -> int:
    """Under SPMD it is 1, since `xla:0` stands for them all."""
    return 1 if is_spmd() else addressable_runtime_device_count()


def local_device_count() -> int:
    return local_process_count() * addressable_device_count()


def global_device_count() -> int:
    return process_count() * addressable_device_count()


def host_index() -> int:
    return plugins._registered.get(plugin.device_type() or "", plugins.DevicePlugin()).host_index()


def addressable_runtime_device_count() -> int:
    return device_module.device_count()


def global_runtime_device_count() -> int:
    return process_count() * addressable_runtime_device_count()


def runtime_device_attributes(device: str) -> dict[str, Any]:
    """`device` is a name such as "xla:0", or its real name, such as "CPU:0"."""
    kind, _, number = str(device).partition(":")
    own: device_module.Device = device
    if kind == device_type() and number.isdecimal():
        own = int(number) - process_index() * addressable_runtime_device_count()
        if not 0 <= own < addressable_runtime_device_count():
            raise ValueError(f"expected a device of this process, got {device}")
    with device_module.device(own):
        return dict(_C.device_description()["attributes"])


def global_runtime_device_attributes() -> list[dict[str, Any]]:
    """Other processes' devices are taken to be like this one's."""
    own = [
        runtime_device_attributes(f"xla:{index}")
        for index in range(addressable_runtime_device_count())
    ]
    everyones = enumerate(own * process_count())
    return [attributes | {"name": f"{device_type()}:{number}"} for number, attributes in everyones]


def use_spmd(auto: bool = False) -> None:
    mode.turn_on(auto)


def is_spmd() -> bool:
    return mode.is_on()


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
        "get_master_ip: no metadata server is asked for the hosts; read MASTER_ADDR instead"
    )
