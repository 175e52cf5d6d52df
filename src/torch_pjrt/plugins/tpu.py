"""The variables by which libtpu learns its chip and its peers. It takes no client options."""

import math
import os

from torch_pjrt import settings
from torch_pjrt.plugins import discovery
from torch_pjrt.ranks import Place

_FIRST_PORT = 8476
# TPU7x, whose bounds have a fourth axis for the two cores of a chip.
_TWO_CORES_IN_BOUNDS = "0x0076"
# How a host's chips are wired, by their number.
_CHIP_GRIDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}


def environment(place: Place) -> dict[str, str]:
    """Leaves out what the user has set."""
    variables = {} if place.is_alone else _for_one_chip(place)
    if discovery.tpu_chip_count() == 0:
        # Else it would keep asking for Google Cloud's metadata server.
        variables["TPU_SKIP_MDS_QUERY"] = "1"
    return {name: value for name, value in variables.items() if name not in os.environ}


def _for_one_chip(place: Place) -> dict[str, str]:
    chips = _grid("TPU_CHIPS_PER_HOST_BOUNDS", _CHIP_GRIDS.get(place.local_count, "1,1,1"))
    hosts = _grid("TPU_HOST_BOUNDS", "1,1,1")
    names = (settings.text("TPU_WORKER_HOSTNAMES") or "localhost").split(",")
    bounds = [chip * host for chip, host in zip(chips, hosts, strict=True)]
    if not math.prod(bounds) == len(names) * place.local_count == place.count:
        raise RuntimeError(
            f"expected a TPU chip for each of {place.count} ranks, but TPU_CHIPS_PER_HOST_BOUNDS "
            f"is {chips}, TPU_HOST_BOUNDS is {hosts} and TPU_WORKER_HOSTNAMES is {names}"
        )
    host = settings.integer("TPU_WORKER_ID", least=0)
    first_task = place.index - place.local_index if host is None else host * place.local_count
    ports = range(_FIRST_PORT, _FIRST_PORT + place.local_count)
    cores = _TWO_CORES_IN_BOUNDS in discovery.tpu_chips()
    return {
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1,2" if cores else "1,1,1",
        "TPU_PROCESS_BOUNDS": ",".join(map(str, [*bounds, 1] if cores else bounds)),
        "TPU_VISIBLE_CHIPS": str(place.local_index),
        "CLOUD_TPU_TASK_ID": str(first_task + place.local_index),
        "TPU_PROCESS_ADDRESSES": ",".join(f"{n.strip()}:{port}" for n in names for port in ports),
        "TPU_PROCESS_PORT": str(ports[place.local_index]),
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


def _grid(name: str, default: str) -> list[int]:
    sizes = (settings.text(name) or default).split(",")
    if len(sizes) != 3 or not all(size.strip().isdecimal() for size in sizes):
        raise ValueError(f"{name} must be three integers, such as 2,2,1, got {','.join(sizes)!r}")
    return [int(size) for size in sizes]
