"""In eager mode each op is a program of its own, except inside `torch_xla.compile`."""

import contextlib
from collections.abc import Iterator

from torch_pjrt import _C, settings


def eager_mode(enable: bool) -> None:
    _C.set_eager(bool(enable))


def is_eager_mode() -> bool:
    return _C.is_eager()


@contextlib.contextmanager
def eager_mode_context(enable: bool) -> Iterator[bool]:
    """Yields the mode that it will restore."""
    before = is_eager_mode()
    eager_mode(enable)
    try:
        yield before
    finally:
        eager_mode(before)


eager_mode(settings.start_eager())
