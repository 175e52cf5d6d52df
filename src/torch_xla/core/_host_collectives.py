"""The collectives of `xm` on Python objects. Each syncs first, and waits for every rank."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_pjrt import ranks
from torch_pjrt.distributed import process_groups
from torch_xla import _nested, _replication, _steps

__all__ = ["do_on_ordinals", "mesh_reduce", "rendezvous", "xla_rendezvous"]


def xla_rendezvous(
    payload: bytes = b"", ordinals: Sequence[int] | None = None, tag: str | None = None
) -> list[bytes]:
    """A barrier that returns every rank's payload."""
    world = _replication.replicas()
    if ordinals and sorted(ordinals) != list(world):
        raise ValueError(f"rendezvous: expected all {len(world)} ranks, got {ordinals}")
    if not isinstance(payload, bytes):
        raise TypeError(f"rendezvous: expected bytes, got {type(payload).__name__}")
    _steps.end_step("the ranks met at a rendezvous")
    return process_groups.gather_bytes(world, payload)


def rendezvous(tag: str, payload: bytes = b"", replicas: Sequence[int] = ()) -> list[bytes]:
    return xla_rendezvous(payload, replicas, tag)


def _on_cpu(data: Any) -> Any:
    return _nested.rewrite(data, torch.is_tensor, lambda tensor: tensor.detach().cpu())


def mesh_reduce(tag: str, data: Any, reduce_fn: Callable[[list[Any]], Any]) -> Any:
    """Returns `reduce_fn` of every rank's `data`, with its tensors on the CPU."""
    saved = io.BytesIO()
    torch.save(_on_cpu(data), saved)
    payloads = rendezvous(tag, saved.getvalue())
    # The pickles come from this job's own ranks, as in torch.distributed's object collectives.
    return reduce_fn([torch.load(io.BytesIO(each), weights_only=False) for each in payloads])


def do_on_ordinals(
    target: Callable[..., Any], data: Sequence[Any] = (), ordinals: Sequence[int] = (0,)
) -> Any:
    """Calls `target` on CPU copies of `data` on those ranks, while the others wait."""
    _steps.end_step("do_on_ordinals() was called")
    result = target(*_on_cpu(data)) if ranks.rank() in ordinals else None
    rendezvous("do_on_ordinals")
    return result
