"""What the device has done. Reading waits for the programs that have been launched."""

from typing import NamedTuple

from torch_pjrt import _C


class Metric(NamedTuple):
    samples: int
    total: int
    #: Up to 1,024 pairs of the time in seconds and the value. Durations are in nanoseconds.
    latest: tuple[tuple[float, int], ...]


def counters() -> dict[str, int]:
    _C.wait(False)
    return _C.counters()


def metrics() -> dict[str, Metric]:
    _C.wait(False)
    return {name: Metric(*data) for name, data in _C.metrics().items()}


def clear_counters() -> None:
    _C.wait(False)
    _C.clear_counters()


def clear_metrics() -> None:
    _C.wait(False)
    _C.clear_metrics()
