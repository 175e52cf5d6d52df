"""PyTorch/XLA traces these functions once, to save time. Recording is cheap here, so they run."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torch_pjrt import device_module


def assume_pure(
    fn: Callable[..., Any], *, add_rng_seed_argument: bool = False
) -> Callable[..., Any]:
    """With the flag, a call takes `rng_seed=`, from which its random numbers follow."""

    @functools.wraps(fn)
    def seeded(*args: Any, rng_seed: int | torch.Tensor, **kwargs: Any) -> Any:
        with torch.random.fork_rng([device_module.current_device()], device_type="xla"):
            device_module.manual_seed(int(rng_seed))
            return fn(*args, **kwargs)

    return seeded if add_rng_seed_argument else fn


def assume_pure_torch(func: Callable[..., Any], use_cache: bool = False) -> Callable[..., Any]:
    return func


class PureModule(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._module(*args, **kwargs)
