"""Runs an iterator ahead of its consumer, on a thread."""

import atexit
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

_PATIENCE_S = 5

_running: "weakref.WeakSet[Prefetcher]" = weakref.WeakSet()


class Prefetcher:
    """Gives the source's items in order, and then its exception, if it had one."""

    def __init__(self, source: Iterator[Any], depth: int) -> None:
        self._depth = depth
        self._changed = threading.Condition()
        self._ready: deque[Any] = deque()
        self._ended = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(
            target=self._fill, args=(source,), name="xla loader", daemon=True
        )
        _running.add(self)
        self._thread.start()

    def __next__(self) -> Any:
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._ended)
            self._changed.notify_all()
            if self._ready:
                return self._ready.popleft()
            error, self._error = self._error, None
        raise error or StopIteration

    def close(self) -> None:
        """Also waits a while for the item being fetched, so that the source can be used again."""
        with self._changed:
            self._ended = True
            self._ready.clear()
            self._changed.notify_all()
        if self._thread is not threading.current_thread():
            self._thread.join(_PATIENCE_S)

    def _fill(self, source: Iterator[Any]) -> None:
        try:
            for item in source:
                with self._changed:
                    if not self._ended:
                        self._ready.append(item)
                    del item  # Else whether its buffer can be donated would depend on timing.
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._ended or len(self._ready) < self._depth)
                    if self._ended:
                        return
        except BaseException as error:
            self._error = error
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()


@atexit.register
def _close_all() -> None:
    """A thread that is inside PyTorch when the interpreter ends would abort the process."""
    for prefetcher in list(_running):
        prefetcher.close()
