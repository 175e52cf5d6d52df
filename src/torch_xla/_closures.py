"""Functions that wait for the next sync, so that reading a tensor does not split a step."""

import atexit
import dataclasses
import functools
import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from torch_pjrt import _C, ranks

_MOST_IN_BACKGROUND = 100


@dataclasses.dataclass
class _Closures:
    queued: deque[tuple[Callable[[], object], bool]] = dataclasses.field(default_factory=deque)
    in_background: deque[Future[object]] = dataclasses.field(default_factory=deque)
    worker: ThreadPoolExecutor | None = None


_own = ranks.per_rank(_Closures)


def add(closure: Callable[..., object], args: Sequence[object], run_async: bool) -> None:
    _own().queued.append((functools.partial(closure, *args), run_async))


def run_queued() -> None:
    """Also raises the errors of the closures that have finished in the background."""
    own = _own()
    if not own.queued and not own.in_background:
        return
    while own.in_background and (
        own.in_background[0].done() or len(own.in_background) >= _MOST_IN_BACKGROUND
    ):
        own.in_background.popleft().result()
    # Those that a closure adds belong to the next step.
    due = [own.queued.popleft() for _ in range(len(own.queued))]
    for closure, run_async in due:
        if not run_async:
            closure()
            continue
        own.worker = own.worker or ThreadPoolExecutor(
            1, "xla step closures", _C.set_device, (_C.current_device(),)
        )
        own.in_background.append(own.worker.submit(closure))


def finish() -> None:
    """Waits for those that are running in the background, and raises their errors."""
    while _own().in_background:
        _own().in_background.popleft().result()


@atexit.register
def _finish_at_exit() -> None:
    """A closure that failed after the last sync must not pass for success."""
    try:
        finish()
    except Exception:
        _C.fail_at_exit()
        raise


def _forget_the_parents() -> None:
    _own().worker = None
    _own().in_background.clear()


os.register_at_fork(after_in_child=_forget_the_parents)
