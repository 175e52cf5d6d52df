"""`scan` as one loop on the device, and its gradient as another that runs backward.

Only each iteration's carries are saved: the backward loop computes the body again, with the same
random numbers.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_pjrt import _C
from torch_pjrt.loops import bodies
from torch_pjrt.loops.bodies import Captured, Signature, Tensors, require
from torch_pjrt.loops.closures import Closure

#: From the carries and a row of each sequence, to the next carries and any outputs.
Step = Callable[[Tensors], Tensors]


def _is_differentiable(signature: Signature) -> bool:
    return signature[1].is_floating_point or signature[1].is_complex


def _chosen(items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


@dataclasses.dataclass
class _Loop:
    step: Step
    carries: int
    arguments: list[Signature]
    #: Which arguments get a gradient: the carries that can have one, and the rows that want one.
    has_gradient: list[bool]
    outside: Tensors = dataclasses.field(default_factory=list)
    #: Which results are given a gradient.
    takes_gradient: list[bool] = dataclasses.field(default_factory=list)

    def _trace(self, arguments: Tensors) -> tuple[Tensors, Closure]:
        for argument in _chosen(arguments, self.has_gradient):
            argument.requires_grad_()
        with Closure(arguments) as closure:
            results = self.step(arguments)
        results = [closure.inside(result) for result in results]
        require(closure.has_found_all(results))
        return results, closure

    def capture_forward(self, inputs_need_gradients: bool) -> Captured:
        """If anything needs a gradient, the carries are further outputs."""

        def run(arguments: Tensors) -> Tensors:
            results, closure = self._trace(arguments)
            self.outside = closure.originals
            if not (inputs_need_gradients or self.outside):
                return results
            outputs = [result.requires_grad for result in results[self.carries :]]
            self.takes_gradient = self.has_gradient[: self.carries] + outputs
            return results + arguments[: self.carries]

        return bodies.capture(self.arguments, run)

    def capture_backward(self, results: list[Signature]) -> Captured:
        """It carries the gradients of the carries and of what is outside. Its rows are the outputs'
        gradients and the forward arguments, and it gives the rows' gradients."""
        given = _chosen(results[: len(self.takes_gradient)], self.takes_gradient)
        carried = sum(self.has_gradient[: self.carries])
        first_row = carried + len(self.outside)

        def run(values: Tensors) -> Tensors:
            sums, arguments = values[carried:first_row], values[-len(self.arguments) :]
            grads = values[:carried] + values[first_row : -len(self.arguments)]
            made, closure = self._trace(arguments)
            require(list(map(id, closure.originals)) == list(map(id, self.outside)))
            made = _chosen(made, self.takes_gradient)
            inputs = _chosen(arguments, self.has_gradient)
            is_live = [each.requires_grad for each in made]
            with torch.autocast("xla", enabled=False):
                found = torch.autograd.grad(
                    _chosen(made, is_live),
                    inputs + closure.proxies,
                    _chosen(grads, is_live),
                    materialize_grads=True,
                )
            sums = [a + b for a, b in zip(sums, found[len(inputs) :], strict=True)]
            return [*found[:carried], *sums, *found[carried : len(inputs)]]

        outside = bodies.signatures(self.outside)
        return bodies.capture(given[:carried] + outside + given[carried:] + self.arguments, run)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, loop: _Loop, forward: Captured, backward: Captured, *inputs: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        given, seed = inputs[: len(loop.arguments)], bodies.seed_for(forward, backward)
        made = _C.scan(forward.body, [*given, *forward.closure, *seed], loop.carries, False)
        results, history = made[: len(loop.takes_gradient)], made[len(loop.takes_gradient) :]
        context.loop, context.body = loop, backward.body
        context.save_for_backward(*history, *given[loop.carries :], *backward.closure, *seed)
        context.mark_non_differentiable(*_chosen(results, [not t for t in loop.takes_gradient]))
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        loop: _Loop = context.loop
        given, carried = _chosen(grads, loop.takes_gradient), sum(loop.has_gradient[: loop.carries])
        first_row = carried + len(loop.outside)
        sums = [torch.zeros_like(each) for each in loop.outside]
        operands = [*given[:carried], *sums, *given[carried:], *context.saved_tensors]
        found = _C.scan(context.body, operands, first_row, True)
        of_arguments = iter(found[:carried] + found[first_row:])
        of_inputs = [next(of_arguments) if flag else None for flag in loop.has_gradient]
        return None, None, None, *of_inputs, *found[carried:first_row]


def scan(step: Step, carries: Sequence[torch.Tensor], sequences: Sequence[torch.Tensor]) -> Tensors:
    """The last carries, and the stacked outputs."""
    inputs, carried = [*carries, *sequences], bodies.signatures(carries)
    bodies.require_plain(inputs)
    arguments = carried + [(each.shape[1:], each.dtype) for each in sequences]
    has_gradient = [*map(_is_differentiable, carried), *(s.requires_grad for s in sequences)]
    loop = _Loop(step, len(carries), arguments, has_gradient)
    if torch.is_grad_enabled():
        forward = loop.capture_forward(any(each.requires_grad for each in inputs))
    else:
        forward = bodies.capture(arguments, step)
    require(forward.results[: len(carries)] == carried and len(forward.results) > 0)
    if not loop.takes_gradient:
        operands = [*inputs, *forward.closure, *bodies.seed_for(forward)]
        return _C.scan(forward.body, operands, len(carries), False)
    bodies.require_plain(loop.outside)
    backward = loop.capture_backward(forward.results)
    # The views let a loop around this one find its own closure.
    views = [each.view_as(each) for each in inputs + loop.outside]
    return list(_Scan.apply(loop, forward, backward, *views))
