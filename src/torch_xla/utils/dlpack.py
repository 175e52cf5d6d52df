"""DLPack exchange, by copying: a device buffer may be donated, so it is never lent out."""

from typing import Any

import torch
import torch.utils.dlpack


def to_dlpack(xla_tensor: torch.Tensor) -> Any:
    return torch.utils.dlpack.to_dlpack(xla_tensor.detach().cpu().resolve_conj().resolve_neg())


def from_dlpack(ext_tensor: Any) -> torch.Tensor:
    """Takes a capsule, or anything with `__dlpack__`."""
    if isinstance(ext_tensor, torch.Tensor):
        return ext_tensor.detach().to("xla", copy=True)
    return torch.utils.dlpack.from_dlpack(ext_tensor).to("xla")
