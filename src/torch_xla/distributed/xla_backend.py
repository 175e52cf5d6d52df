"""Programs import this for the "xla" backend, which importing torch has registered."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from torch_pjrt import _C
from torch_pjrt.distributed import process_groups


class _ByBackend(type(dist.ProcessGroup)):  # type: ignore[misc]
    def __instancecheck__(cls, group: object) -> bool:
        return isinstance(group, dist.ProcessGroup) and any(
            device.type == "xla" and isinstance(group._get_backend(device), _C.Backend)
            for device in map(torch.device, group._device_types)
        )


class ProcessGroupXla(dist.ProcessGroup, metaclass=_ByBackend):
    """Any group whose xla tensors go through the "xla" backend counts as one of these."""

    def __new__(cls, prefix_store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
        return process_groups.make_group(
            prefix_store, "ProcessGroupXla", rank, range(size), timeout
        )
