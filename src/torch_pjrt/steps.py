"""Where one program ends and the next begins."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch

from torch_pjrt import _C, ranks, settings

_Result = TypeVar("_Result")

_syncs_at_last_step: WeakKeyDictionary[torch.optim.Optimizer, int] = WeakKeyDictionary()


@dataclasses.dataclass
class _Progress:
    has_failed: bool = False
    has_compiled_call: bool = False


_progress = ranks.per_rank(_Progress)


def sync(wait: bool = False) -> None:
    """Launches all that has been recorded as one program. It changes speed, never results."""
    end_step("sync() was called", wait)


def end_step(cause: str, wait: bool = False) -> None:
    """A sync, with what explain() should say of it."""
    _progress().has_compiled_call = False
    _C.end_step(wait or settings.sync_waits(), cause)


def wait() -> None:
    """Waits for the programs that have been launched, and raises their errors.

    A call of a function of torch.compile since the last sync counts as launched.
    """
    progress = _progress()
    if progress.has_compiled_call and not _C.is_in_region():
        progress.has_compiled_call = False
        _C.sync(False, "the host waited for a compiled call")
    _C.wait(True)


def run_compiled(call: Callable[[list[Any]], _Result], arguments: list[Any]) -> _Result:
    """In eager mode the call is one program, as a step is."""
    if not _C.is_eager():
        _progress().has_compiled_call = True
        return call(arguments)
    with region(must_stay_whole=False):
        result = call(arguments)
        _C.sync(settings.sync_waits(), "a compiled call ended in eager mode")
    return result


@dataclasses.dataclass
class Region:
    #: Once the region has ended: equal for regions that recorded the same ops on the same shapes.
    fingerprint: int = 0


@contextlib.contextmanager
def region(must_stay_whole: bool) -> Iterator[Region]:
    """Inside, ops are recorded even in eager mode, and optimizers do not end the program."""
    recorded = Region()
    _C.begin_region(must_stay_whole)
    try:
        yield recorded
    finally:
        recorded.fingerprint = _C.end_region()


def after_optimizer_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Ends the program, unless the training loop does that itself."""
    if torch.compiler.is_compiling() or not _C.is_running():
        return
    if _is_inside_another_step(sys._getframe(1)):
        return
    _C.end_transaction()
    if _C.is_in_region():
        return
    loop_syncs = _syncs_at_last_step.get(optimizer, 0) != _C.sync_count()
    _syncs_at_last_step[optimizer] = _C.sync_count()
    if not loop_syncs and any(p.is_xla for g in optimizer.param_groups for p in g["params"]):
        _C.sync(settings.sync_waits(), "the optimizer stepped")


def _is_inside_another_step(step: FrameType) -> bool:
    """A wrapper such as ZeRO has more to record once the optimizer inside it has stepped."""
    caller = step.f_back
    while caller is not None and caller.f_code is not step.f_code:
        caller = caller.f_back
    return caller is not None


def note_failure() -> None:
    """This rank is about to end with an exception that the interpreter will not see."""
    _progress().has_failed = True


def _has_failed() -> bool:
    has_crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    return _progress().has_failed or (has_crashed and not ranks.are_threads())


def finish_rank() -> None:
    """Gives the peers their collectives, and lets the plugin finish before it is torn down."""
    try:
        _C.close_all_groups(_has_failed())
    finally:
        _C.wait(False)
        if not _has_failed():
            _C.raise_errors_of_all_threads()


def at_exit() -> None:
    """A failure that no read or sync has raised must not pass for success."""
    try:
        was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
        if _C.is_stuck_since_interrupt(was_interrupted and _has_failed()):
            _C.skip_teardown_at_exit()
        else:
            finish_rank()
    except KeyboardInterrupt:
        _C.fail_at_exit()
    except (RuntimeError, IndexError) as error:
        print(f"torch-pjrt: work that was never waited for failed: {error}", file=sys.stderr)
        _C.fail_at_exit()
