"""Saves each xla tensor to a file of its own, so that the host holds one copy at a time."""

import dataclasses
import itertools
import os
from pathlib import Path
from typing import Any

import torch

from torch_xla import _nested
from torch_xla.core import xla_model as xm


@dataclasses.dataclass
class TensorReference:
    """Stands in the saved structure for the tensor in the file of this number."""

    tid: int


def _folder(path: str | os.PathLike[str]) -> Path:
    return Path(f"{os.fspath(path)}.tensors")


def save(
    data: Any, path: str | os.PathLike[str], master_only: bool = True, global_master: bool = False
) -> None:
    """Every rank calls it, and those that `xm.save` would choose write."""
    xm._maybe_convert_to_cpu(data, convert=False)
    if master_only and not xm.is_master_ordinal(local=not global_master):
        return
    _folder(path).mkdir(exist_ok=True)
    # First the structure, so that a save that is cut short cannot load as a mixture of two.
    for stale in (Path(path), *_folder(path).glob("tensor_*.pt")):
        stale.unlink(missing_ok=True)
    numbers = itertools.count()

    def store(tensor: torch.Tensor) -> TensorReference:
        reference = TensorReference(next(numbers))
        torch.save(_nested.to_cpu(tensor), _folder(path) / f"tensor_{reference.tid}.pt")
        return reference

    torch.save(_nested.rewrite(data, _nested.is_on_xla, store), path)


def load(path: str | os.PathLike[str]) -> Any:
    """The tensors come back on the CPU."""
    with torch.serialization.safe_globals([TensorReference]):
        structure = torch.load(path)
    return _nested.rewrite(
        structure,
        lambda item: isinstance(item, TensorReference),
        lambda reference: torch.load(_folder(path) / f"tensor_{reference.tid}.pt"),
    )
