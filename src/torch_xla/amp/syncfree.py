"""PyTorch's fused optimizers, with `found_inf` as an argument of the step.

If that scalar tensor is not zero the step changes nothing, and the host need not read it.
"""

from collections.abc import Callable
from typing import Any

import torch

_FUSED: dict[str, Any] = {"foreach": None, "fused": True}


class _SyncFree(torch.optim.Optimizer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | _FUSED)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The state may be that of an optimizer that was not fused."""
        groups = [group | _FUSED for group in state_dict["param_groups"]]
        super().load_state_dict(state_dict | {"param_groups": groups})

    def step(
        self, closure: Callable[[], Any] | None = None, found_inf: torch.Tensor | None = None
    ) -> Any:
        if found_inf is not None and found_inf.numel() != 1:
            raise ValueError(f"expected a scalar as found_inf, got shape {tuple(found_inf.shape)}")
        with torch.enable_grad():
            loss = closure() if closure else None
        scalers_own = getattr(self, "found_inf", None)  # GradScaler passes it as an attribute.
        flag = scalers_own if found_inf is None else found_inf
        # The fused kernels skip on exactly one.
        self.found_inf = None if flag is None else (flag != 0).float().reshape(())
        try:
            if self.found_inf is None or not self._must_skip_on_host(self.found_inf):
                self._stock_step()
        finally:
            self.found_inf = scalers_own
        return loss

    def _stock_step(self) -> None:
        """Without its hooks, which run around this class's step."""
        step: Any = super().step.__func__  # type: ignore[attr-defined]
        (step.__wrapped__ if getattr(step, "hooked", False) else step)(self)

    def _must_skip_on_host(self, found_inf: torch.Tensor) -> bool:
        return False


class SGD(_SyncFree, torch.optim.SGD):
    def _must_skip_on_host(self, found_inf: torch.Tensor) -> bool:
        """The first step is not dampened, so the host has to know which one that is."""
        is_first = any(
            p.grad is not None and self.state[p].get("momentum_buffer") is None
            for group in self.param_groups
            if group["momentum"] and group["dampening"]
            for p in group["params"]
        )
        return is_first and bool(found_inf)


class Adam(_SyncFree, torch.optim.Adam):
    pass


class AdamW(_SyncFree, torch.optim.AdamW):
    pass
