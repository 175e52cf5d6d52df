"""Captures a function of tensors once, for a loop or a branch to run on the device."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple, ParamSpec, TypeVar

import torch
from torch._subclasses.fake_tensor import is_fake

from torch_pjrt import _C

Tensors = list[torch.Tensor]
Signature = tuple[Sequence[int], torch.dtype]
_Given = ParamSpec("_Given")
_Result = TypeVar("_Result")

is_capturing = ContextVar("is_capturing", default=False)


class NotCapturableError(Exception):
    """The caller should run the body in Python, where a mistake of the user's shows again."""


class Captured(NamedTuple):
    body: _C.Body
    #: The tensors from outside that it reads, as they were.
    closure: Tensors
    results: list[Signature]


def signatures(tensors: Sequence[torch.Tensor]) -> list[Signature]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


def require(condition: bool) -> None:
    if not condition:
        raise NotCapturableError


def require_plain(values: Sequence[object]) -> None:
    require(torch._C._functorch.peek_interpreter_stack() is None)
    for value in values:
        require(
            isinstance(value, torch.Tensor) and value.device.type == "xla" and value.numel() > 0
        )
        require(not hasattr(value, "__tensor_flatten__") and not is_fake(value))


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """No stand-in may reach autocast's cache, a checkpoint, or autograd's own threads."""
    was_caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    before = is_capturing.set(True)
    try:
        with (
            torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield
    finally:
        is_capturing.reset(before)
        torch.set_autocast_cache_enabled(was_caching)


def capture(arguments: Sequence[Signature], function: Callable[[Tensors], Tensors]) -> Captured:
    results: list[Signature] = []

    def run(stand_ins: Tensors) -> Tensors:
        made = list(function(stand_ins))
        require_plain(made)
        results.extend(signatures(made))
        return made

    try:
        with _isolated():
            return Captured(*_C.capture_body(arguments, run), results)
    except Exception as error:
        raise NotCapturableError from error


def seed_for(*bodies: Captured) -> Tensors:
    """The operand from which each run of these bodies derives its random keys, if it has any."""
    if not any(each.body.draws_random_numbers for each in bodies):
        return []
    return [torch.empty((), dtype=torch.int64, device="xla").random_()]


def count_fallback() -> None:
    _C.increment("ControlFlowInPython")


def outside_dynamo(function: Callable[_Given, _Result]) -> Callable[_Given, _Result]:
    """Dynamo would unroll the loop. A break in its graph does not end the step's program."""

    @functools.wraps(function)
    def call(*args: _Given.args, **kwargs: _Given.kwargs) -> _Result:
        is_traced = torch.compiler.is_dynamo_compiling() or "torch._dynamo" in sys.modules
        return (torch._disable_dynamo(function) if is_traced else function)(*args, **kwargs)

    return call
