"""Clips gradients of which each rank holds a part."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist


def clip_parts_(
    parts: Sequence[torch.Tensor],
    max_norm: float,
    norm_type: float,
    groups: Sequence[dist.ProcessGroup],
    replicated: Sequence[torch.Tensor] = (),
) -> torch.Tensor:
    """Returns the norm of `replicated` and of the parts on all ranks of each group in turn."""
    is_maximum = math.isinf(norm_type)

    def norms_of(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        present = (tensor.float() for tensor in tensors if tensor.numel())
        return [torch.linalg.vector_norm(tensor, norm_type) for tensor in present]

    norms = torch.stack([torch.zeros((), device="xla"), *norms_of(parts)])
    total = norms.max() if is_maximum else norms.pow(norm_type).sum()
    for group in groups:
        dist.all_reduce(total, dist.ReduceOp.MAX if is_maximum else dist.ReduceOp.SUM, group)
    norms = torch.stack([total if is_maximum else total.pow(1 / norm_type), *norms_of(replicated)])
    norm: torch.Tensor = torch.linalg.vector_norm(norms, norm_type)
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for tensor in (*parts, *replicated):
        tensor.mul_(factor)
    return norm
