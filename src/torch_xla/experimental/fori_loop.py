"""Loops whose condition stays on the device. One that needs a gradient runs in Python."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_pjrt.loops import bodies, branches


def _listed(values: Any) -> list[torch.Tensor]:
    return list(values) if isinstance(values, tuple | list) else [values]


@bodies.outside_dynamo
def while_loop(
    cond_fn: Callable[..., torch.Tensor],
    body_fn: Callable[..., Any],
    carried_inputs: Sequence[torch.Tensor],
    additional_inputs: Sequence[Any] | None = None,
) -> list[torch.Tensor]:
    """Both functions take the carried inputs, and then the additional ones."""
    carries, extras = list(carried_inputs), additional_inputs or ()

    def goes_on(*values: torch.Tensor) -> torch.Tensor:
        return cond_fn(*values, *extras)

    def step(*values: torch.Tensor) -> list[torch.Tensor]:
        if len(results := _listed(body_fn(*values, *extras))) != len(values):
            raise ValueError(f"while_loop: expected {len(values)} results, got {len(results)}")
        return results

    try:
        return branches.while_loop(goes_on, step, carries)
    except bodies.NotCapturableError:
        bodies.count_fallback()
    while goes_on(*carries):
        carries = step(*carries)
    return carries


def fori_loop(
    lower: torch.Tensor | int,
    upper: torch.Tensor | int,
    body_fun: Callable[..., Any],
    *input_value: torch.Tensor,
) -> list[torch.Tensor]:
    """Applies `body_fun(*values)` `upper - lower` times. The first result is what is left."""
    left = torch.as_tensor(upper - lower, device=input_value[0].device if input_value else None)
    return while_loop(
        lambda count, *_: count > 0,
        lambda count, *values: (count - 1, *_listed(body_fun(*values))),
        (left, *input_value),
    )
