"""`while` and `if` on the device. Neither has a gradient, so a body that needs one is refused."""

from collections.abc import Callable, Sequence

import torch

from torch_pjrt import _C
from torch_pjrt.loops import bodies
from torch_pjrt.loops.bodies import Tensors, require


def _capture(
    function: Callable[..., Sequence[torch.Tensor]], carries: Sequence[torch.Tensor] = ()
) -> bodies.Captured:
    def run(stand_ins: Tensors) -> Tensors:
        results = list(function(*stand_ins))
        require(
            not (torch.is_grad_enabled() and any(r.requires_grad for r in (*results, *carries)))
        )
        return results

    return bodies.capture(bodies.signatures(carries), run)


def while_loop(
    goes_on: Callable[..., torch.Tensor],
    step: Callable[..., Sequence[torch.Tensor]],
    carries: Sequence[torch.Tensor],
) -> Tensors:
    require(len(carries) > 0)
    bodies.require_plain(carries)
    condition = _capture(lambda *values: [goes_on(*values).bool().reshape(())], carries)
    body = _capture(step, carries)
    require(body.results == bodies.signatures(carries))
    operands = [*carries, *condition.closure, *body.closure, *bodies.seed_for(condition, body)]
    return _C.loop_while(condition.body, body.body, operands)


def cond(
    predicate: torch.Tensor,
    if_true: Callable[[], Sequence[torch.Tensor]],
    if_false: Callable[[], Sequence[torch.Tensor]],
) -> Tensors:
    bodies.require_plain([predicate])
    first, second = _capture(if_true), _capture(if_false)
    require(predicate.numel() == 1 and first.results == second.results != [])
    operands = [predicate, *first.closure, *second.closure, *bodies.seed_for(first, second)]
    return _C.branch(first.body, second.body, operands)
