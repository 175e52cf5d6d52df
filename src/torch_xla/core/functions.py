"""Collectives with gradients. Only SyncBatchNorm communicates in the backward pass."""

from typing import Any

import torch

from torch_xla import runtime
from torch_xla.core import xla_model as xm
from torch_xla.core._collectives import Groups


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, value: torch.Tensor, reduce_type: str, scale: float, groups: Groups
    ) -> torch.Tensor:
        ctx.reduce_type, ctx.scale = reduce_type, scale
        reduced: torch.Tensor = xm.all_reduce(reduce_type, value.detach(), groups=groups)
        ctx.save_for_backward(value, reduced)
        return reduced * scale if scale != 1 else reduced

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        value, reduced = ctx.saved_tensors
        grad = grad * ctx.scale
        if ctx.reduce_type == xm.REDUCE_MUL:
            grad = torch.where(value != 0, grad * reduced / value, 0)
        elif ctx.reduce_type in (xm.REDUCE_MIN, xm.REDUCE_MAX):
            grad = torch.where(value == reduced, grad, 0)
        elif ctx.reduce_type != xm.REDUCE_SUM:
            raise RuntimeError(f"all_reduce: {ctx.reduce_type!r} has no gradient")
        return grad, None, None, None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, dim: int) -> torch.Tensor:
        ctx.dim, ctx.shape = dim, value.shape
        return xm.all_gather(value, dim)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        own = grad.tensor_split(runtime.world_size(), ctx.dim)[runtime.global_ordinal()]
        return own.reshape(ctx.shape), None


class _MeanOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: torch.Tensor) -> Any:
        return xm.all_reduce(xm.REDUCE_SUM, value.detach(), 1 / runtime.world_size())

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return _MeanOverRanks.apply(grad)


def all_reduce(
    reduce_type: str, value: torch.Tensor, scale: float = 1.0, groups: Groups = None
) -> torch.Tensor:
    return _AllReduce.apply(value, reduce_type, scale, groups)  # type: ignore[no-any-return]


def all_gather(value: torch.Tensor, dim: int = 0) -> torch.Tensor:
    """Its gradient is this rank's slice of the incoming one, not summed over the ranks."""
    return _AllGather.apply(value, dim)  # type: ignore[no-any-return]


def distributed_mm(w: torch.Tensor, x: torch.Tensor, split: int = 1) -> torch.Tensor:
    """`W @ x`, where each rank has some columns of W in `w`, and an `x` of its own.

    A larger `split` saves memory, by taking the columns of `x` in that many parts.
    """
    rank, world = runtime.global_ordinal(), runtime.world_size()
    if x.size(0) != w.size(1) * world:
        raise ValueError(f"distributed_mm: expected {w.size(1) * world} rows in x, got {x.size(0)}")
    products = []
    for columns in x.chunk(split, dim=1):
        own_rows = all_gather(columns, dim=1).tensor_split(world)[rank]
        products.append(all_reduce(xm.REDUCE_SUM, w @ own_rows).tensor_split(world, dim=1)[rank])
    return torch.cat(products, dim=1)


class SyncBatchNorm(torch.nn.Module):
    """Batch norm over all ranks' batches, which weigh equally. It keeps the biased variance."""

    running_mean: torch.Tensor
    running_var: torch.Tensor

    def __init__(self, num_features: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.weight = torch.nn.Parameter(torch.ones(num_features))
        self.bias = torch.nn.Parameter(torch.zeros(num_features))
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        if not 2 <= batch.dim() <= 5:
            raise ValueError(f"SyncBatchNorm: expected 2 to 5 dimensions, got {batch.dim()}")
        features_last = batch.movedim(1, -1)
        mean, variance = self.running_mean, self.running_var
        if self.training:
            rows = features_last.flatten(end_dim=-2)
            mean = _MeanOverRanks.apply(rows.mean(0))
            variance = _MeanOverRanks.apply((rows - mean).square().mean(0))
            self.running_mean.lerp_(mean.detach(), self.momentum)
            self.running_var.lerp_(variance.detach(), self.momentum)
        normal = (features_last - mean) * torch.rsqrt(variance + self.eps)
        return (normal * self.weight + self.bias).movedim(-1, 1).contiguous()

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}"
