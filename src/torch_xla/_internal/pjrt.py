import functools
from collections.abc import Callable
from typing import Any

from torch_xla import _launching


def run_multiprocess(
    fn: Callable[..., Any], *args: object, start_method: str = "spawn", **kwargs: object
) -> dict[int, Any]:
    """Calls `fn(*args, **kwargs)` on each rank, and returns the results by ordinal."""
    return _launching.run_on_ranks(functools.partial(fn, *args, **kwargs), start_method)
