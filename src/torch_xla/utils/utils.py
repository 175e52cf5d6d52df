"""PyTorch/XLA's `xu`."""

import functools
import itertools
import os
import shutil
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch_pjrt import settings
from torch_pjrt.distributed import launcher
from torch_xla import _nested
from torch_xla._nested import DataWrapper as DataWrapper


class SampleGenerator:
    """Fake data: the same batch, `sample_count` times on each pass."""

    def __init__(self, data: Any, sample_count: int) -> None:
        self._data, self._sample_count = data, sample_count
        self._own_pass = iter(self)

    def __len__(self) -> int:
        return self._sample_count

    def __iter__(self) -> Iterator[Any]:
        return itertools.repeat(self._data, self._sample_count)

    def __next__(self) -> Any:
        return next(self._own_pass)

    next = __next__


class FnDataGenerator:
    """Fake data: `count` random batches on each pass, each with `func` of it as the target."""

    def __init__(
        self,
        func: Callable[[Any], Any],
        batch_size: int,
        gen_tensor: Callable[..., Any],
        dims: Sequence[int] | None = None,
        count: int = 1,
    ) -> None:
        self._label, self._count = func, count
        self._draw = functools.partial(gen_tensor, batch_size, *(dims or [1]))
        self._own_pass = iter(self)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        batches = (self._draw() for _ in range(self._count))
        return ((batch, self._label(batch)) for batch in batches)

    def __next__(self) -> Any:
        return next(self._own_pass)

    next = __next__


def getenv_as(name: str, type: Callable[[str], Any], defval: Any = None) -> Any:
    if type is bool:
        return defval if settings.text(name) is None else check_env_flag(name)
    if name not in os.environ:
        return defval
    try:
        return type(os.environ[name])
    except ValueError as error:
        raise ValueError(f"{name} must be a valid {type.__name__}: {error}") from None


def check_env_flag(name: str, default: str = "") -> bool:
    """True for a positive integer, and for the usual spellings of true."""
    value = settings.text(name) or default
    if value.lstrip("+-").isdecimal():
        return int(value) > 0
    return settings.flag(name, default=value.lower() in settings.TRUE)


def get_free_tcp_ports(n: int = 1) -> list[int]:
    return launcher.free_ports(n)


def for_each_instance(
    value: Any, select_fn: Callable[[Any], bool], fn: Callable[[Any], object]
) -> None:
    """Calls `fn` once on each item, however deep, that `select_fn` chooses, keys included."""

    def is_chosen(item: Any) -> bool:
        if select_fn(item):
            return True
        if isinstance(item, Mapping):
            _nested.rewrite(list(item), is_chosen, visit)
        return False

    def visit(item: Any) -> Any:
        if id(item) not in seen:
            seen[id(item)] = item
            fn(item)
        return item

    seen: dict[int, object] = {}
    _nested.rewrite(value, is_chosen, visit)
    seen.clear()  # The two functions refer to each other, and would hold the items.


def for_each_instance_rewrite(
    value: Any, select_fn: Callable[[Any], bool], fn: Callable[[Any], Any]
) -> Any:
    """A copy of `value` with `fn`'s result in place of each item that `select_fn` chooses."""
    return _nested.rewrite(value, select_fn, fn)


def as_list(t: Any) -> Any:
    return t if isinstance(t, list | tuple) else [t]


def eprint(*args: object, **kwargs: Any) -> None:
    print(*args, file=sys.stderr, **kwargs)


def null_print(*args: object, **kwargs: object) -> None:
    """For a `printfn` that should print nothing."""


def get_print_fn(debug: bool | None = None) -> Callable[..., None]:
    return eprint if (check_env_flag("DEBUG") if debug is None else debug) else null_print


def timed(fn: Callable[[], Any], msg: str = "", printfn: Callable[[str], object] = eprint) -> Any:
    with TimedScope(msg, printfn):
        return fn()


def parallel_work(num_workers: int, fn: Callable[..., Any], *args: Iterable[Any]) -> list[Any]:
    with ThreadPoolExecutor(num_workers) as pool:
        return list(pool.map(fn, *args))


class Cleaner:
    """Calls `func` when this object goes."""

    def __init__(self, func: Callable[[], object]) -> None:
        weakref.finalize(self, func)


class LazyProperty:
    """`value` is what `gen_fn` returned when it was first asked for."""

    def __init__(self, gen_fn: Callable[[], Any]) -> None:
        self._make: Callable[[], Any] | None = gen_fn

    @property
    def value(self) -> Any:
        if self._make is not None:
            self._value, self._make = self._make(), None
        return self._value


class TmpFolder:
    """A new folder at `name`, which goes when this object does."""

    def __init__(self) -> None:
        self.name = tempfile.mkdtemp()
        weakref.finalize(self, shutil.rmtree, self.name, ignore_errors=True)


class TimedScope:
    """Prints how long its block took, unless `set_error` was called in it."""

    def __init__(self, msg: str = "", printfn: Callable[[str], object] | None = None) -> None:
        self._label, self._report = msg, printfn or eprint
        self._failed = False

    def __enter__(self) -> "TimedScope":
        self._entered_at = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._failed:
            self._report(f"{self._label}{(time.perf_counter() - self._entered_at) * 1e3:.3f}ms")

    def set_error(self, error: object) -> None:
        self._failed = error is not None
