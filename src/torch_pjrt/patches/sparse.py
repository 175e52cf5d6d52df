"""The users of sparse gradients, which are dense on the device (see csrc/composite/sparse.cpp)."""

import functools
import math
from types import ModuleType
from typing import Any

import torch

from torch_pjrt.patches.registry import Edits, Replace, patch


def _rows_looked_up(grad: torch.Tensor) -> torch.Tensor:
    """The others hold negative zeros, unless the gradient was added to one that `zero_` cleared."""
    rows = grad.reshape(len(grad), -1)
    is_zero = rows == 0
    is_absent = (is_zero & rows.signbit()).all(1)
    is_present = torch.where(is_absent.any(), ~is_absent, ~is_zero.all(1))
    return is_present.view(-1, *[1] * (grad.ndim - 1))


@torch.no_grad()
def _update_rows(parameter: torch.Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    assert parameter.grad is not None
    if not state:
        state.update(
            step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter)
        )
    state["step"] += 1
    is_present = _rows_looked_up(parameter.grad)
    grad = -parameter.grad if group.get("maximize") else parameter.grad
    mean, square, (beta1, beta2) = state["exp_avg"], state["exp_avg_sq"], group["betas"]
    mean += torch.where(is_present, (grad - mean) * (1 - beta1), 0)
    square += torch.where(is_present, (grad * grad - square) * (1 - beta2), 0)
    size = group["lr"] * math.sqrt(1 - beta2 ** state["step"]) / (1 - beta1 ** state["step"])
    parameter -= torch.where(is_present, mean / (square.sqrt() + group["eps"]) * size, 0)


@patch("torch.optim.sparse_adam")
def step_sparse_adam_densely(module: ModuleType) -> Edits:
    """It refuses a dense gradient. As on the CPU, only the rows that were looked up change."""
    stock_step = module.SparseAdam.step

    @functools.wraps(stock_step)
    def step(optimizer: Any, closure: Any = None) -> Any:
        groups = optimizer.param_groups
        if not any(p.is_xla for group in groups for p in group["params"]):
            return stock_step(optimizer, closure)
        loss = None if closure is None else torch.enable_grad()(closure)()
        for group in groups:
            for parameter in group["params"]:
                if parameter.is_xla and parameter.grad is not None:
                    _update_rows(parameter, optimizer.state[parameter], group)
        optimizer.param_groups = [
            group | {"params": [p for p in group["params"] if not p.is_xla]} for group in groups
        ]
        try:
            stock_step(optimizer)
        finally:
            optimizer.param_groups = groups
        return loss

    yield Replace(module.SparseAdam, "step", step)


@patch("torch.nn.parallel.distributed")
def reduce_sparse_embeddings_densely(module: ModuleType) -> Edits:
    """DDP insists on a sparse gradient from an embedding with `sparse=True`."""
    stock_build = module.DistributedDataParallel._build_params_for_reducer

    @functools.wraps(stock_build)
    def build(*args: Any, **kwargs: Any) -> Any:
        parameters, sparse = stock_build(*args, **kwargs)
        return parameters, [s and not p.is_xla for p, s in zip(parameters, sparse, strict=True)]

    yield Replace(module.DistributedDataParallel, "_build_params_for_reducer", build)
