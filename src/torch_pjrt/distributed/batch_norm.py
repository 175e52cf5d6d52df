"""Batch norm over the samples of all of a group's ranks, with no read of the device."""

from typing import Any

import torch
import torch.distributed as dist


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
        context.group, total = group, own.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _SumOverRanks.apply(grad, context.group), None


def train(norm: torch.nn.SyncBatchNorm, batch: torch.Tensor) -> torch.Tensor:
    """The module's forward pass in training. Ranks' batches may be uneven, or empty."""
    x = batch.to(torch.promote_types(batch.dtype, torch.float32))
    axes, per_channel = [0, *range(2, x.dim())], [-1] + [1] * (x.dim() - 2)
    own = torch.cat([x.sum(axes), x.new_full((1,), x.numel() // x.shape[1])])
    totals = _SumOverRanks.apply(own, norm.process_group)
    count = totals[-1].detach()
    mean = totals[:-1] / count
    centered = x - mean.view(per_channel)
    squares = _SumOverRanks.apply(centered.square().sum(axes), norm.process_group)
    if norm.track_running_stats:
        _track(norm, mean.detach(), squares.detach() / (count - 1))
    scale = torch.rsqrt(squares / count + norm.eps)
    out: torch.Tensor = centered * (scale if norm.weight is None else scale * norm.weight).view(
        per_channel
    )
    return (out if norm.bias is None else out + norm.bias.view(per_channel)).to(batch.dtype)


def _track(norm: Any, mean: torch.Tensor, variance: torch.Tensor) -> None:
    batches = norm.num_batches_tracked.add_(1)
    share = 1 / batches if norm.momentum is None else norm.momentum
    for running, latest in ((norm.running_mean, mean), (norm.running_var, variance)):
        running.add_(share * (latest - running))
