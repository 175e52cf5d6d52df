"""Functions that wait for the next sync, so that reading a tensor does not split a step."""

import atexit
import functools
import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from torch_pjrt import _C

_MOST_IN_BACKGROUND = 100

_queued: deque[tuple[Callable[[], object], bool]] = deque()
_in_background: deque[Future[object]] = deque()


@functools.cache
def _background() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "xla step closures")


def add(closure: Callable[..., object], args: Sequence[object], run_async: bool) -> None:
    _queued.append((functools.partial(closure, *args), run_async))


def run_queued() -> None:
    """Also raises the errors of the closures that have finished in the background."""
    while _in_background and (
        _in_background[0].done() or len(_in_background) >= _MOST_IN_BACKGROUND
    ):
        _in_background.popleft().result()
    # Those that a closure adds belong to the next step.
    due = [_queued.popleft() for _ in range(len(_queued))]
    for closure, run_async in due:
        if run_async:
            _in_background.append(_background().submit(closure))
        else:
            closure()


def finish() -> None:
    """Waits for those that are running in the background, and raises their errors."""
    while _in_background:
        _in_background.popleft().result()


@atexit.register
def _finish_at_exit() -> None:
    """A closure that failed after the last sync must not pass for success."""
    try:
        finish()
    except Exception:
        _C.fail_at_exit()
        raise


def _forget_the_parents() -> None:
    _background.cache_clear()
    _in_background.clear()


os.register_at_fork(after_in_child=_forget_the_parents)
