"""Names that import, since libraries import them unasked, and raise when they are used."""

from collections.abc import Callable
from typing import Any, NoReturn

SPMD = "SPMD is not available; run a process for each device, with DTensor, fully_shard or DDP"
LOOPS = "loops inside a program are not available; write the loop in Python"


def function(name: str, why: str) -> Callable[..., NoReturn]:
    def refuse(*_args: object, **_kwargs: object) -> NoReturn:
        raise NotImplementedError(f"{name}: {why}")

    refuse.__name__ = refuse.__qualname__ = name
    return refuse


def cls(name: str, why: str, *class_methods: str) -> Any:
    """It serves in `isinstance`, in annotations and as a base, but has no instances."""
    methods = dict.fromkeys(("__new__", *class_methods), staticmethod(function(name, why)))
    return type(name, (), methods)
