"""Mixed precision: PyTorch's own, under PyTorch/XLA's signatures."""

import inspect
from typing import Any

import torch

from torch_xla.amp import syncfree

__all__ = ["GradScaler", "autocast", "syncfree"]


class autocast(torch.autocast):
    """Takes a device, where PyTorch's takes its type."""

    def __init__(
        self,
        device: torch.device | str,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        cache_enabled: bool = True,
    ) -> None:
        super().__init__(torch.device(device).type, dtype, enabled, cache_enabled)


class GradScaler(torch.amp.GradScaler):
    """Reads nothing from the device with a `syncfree` or fused optimizer, or with `use_zero_grad`.

    The latter steps on zeros in place of gradients that overflowed, where the others skip the step.
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        use_zero_grad: bool = False,
    ) -> None:
        super().__init__("xla", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self.use_zero_grad = use_zero_grad

    def _maybe_opt_step(
        self,
        optimizer: torch.optim.Optimizer,
        optimizer_state: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        found_inf = torch.stack([*optimizer_state["found_inf_per_device"].values()]).sum()
        if "found_inf" in inspect.signature(optimizer.step).parameters:
            return optimizer.step(*args, found_inf=found_inf, **kwargs)  # type: ignore[call-overload]
        if not self.use_zero_grad:
            return super()._maybe_opt_step(optimizer, optimizer_state, *args, **kwargs)
        overflowed = found_inf != 0
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.masked_fill_(overflowed, 0)
        return optimizer.step(*args, **kwargs)
