"""Gives an optimizer state that a checkpoint can be loaded into."""

import torch

from torch_pjrt import steps
from torch_pjrt.spmd import sharding as shardings


def prime_optimizer(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Steps once, on zero gradients and at a rate of zero, so the parameters stay as they are."""
    groups = optimizer.param_groups
    parameters = [p for group in groups for p in group["params"] if p.requires_grad]
    gradients, rates = [p.grad for p in parameters], [group["lr"] for group in groups]
    try:
        for group in groups:
            group["lr"] = group["lr"] and group["lr"] * 0
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
    finally:
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
    for parameter in (p for p in parameters if p.device.type == "xla"):
        sharding = shardings.sharding_of(parameter)
        for state in optimizer.state[parameter].values():
            is_alike = (
                torch.is_tensor(state)
                and state.device.type == "xla"
                and state.shape == parameter.shape
            )
            if is_alike and sharding and sharding.is_tiled:
                shardings.mark(state, sharding)
    steps.sync()
    return optimizer
