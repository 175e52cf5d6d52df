"""Counters and metrics, under PyTorch/XLA's names and in its report format."""

from collections.abc import Iterable

from torch_pjrt import metrics as _source

_PERCENTILES = (1, 5, 10, 20, 50, 80, 90, 95, 99)
_SHORT_COUNTERS = ("CachedCompile", "MarkStep")
_SHORT_METRICS = ("CompileTime", "ExecuteTime", "TransferToDeviceTime", "TransferFromDeviceTime")

clear_counters = _source.clear_counters
clear_metrics = _source.clear_metrics


def clear_all() -> None:
    clear_counters()
    clear_metrics()


def counter_names() -> list[str]:
    return list(_source.counters())


def counter_value(name: str) -> int | None:
    return _source.counters().get(name)


def metric_names() -> list[str]:
    return list(_source.metrics())


def metric_data(name: str) -> _source.Metric | None:
    """The number of samples, their sum, and the latest as pairs of time and value."""
    return _source.metrics().get(name)


def executed_fallback_ops() -> list[str]:
    return [name for name in counter_names() if "::" in name and not name.startswith("xla::")]


def metrics_report() -> str:
    return _report(counter_names(), metric_names())


def short_metrics_report(
    counter_names: Iterable[str] | None = None, metric_names: Iterable[str] | None = None
) -> str:
    counters = counter_names or [*_SHORT_COUNTERS, *executed_fallback_ops()]
    return _report(counters, metric_names or _SHORT_METRICS)


def _report(counter_names: Iterable[str], metric_names: Iterable[str]) -> str:
    counters, metrics = _source.counters(), _source.metrics()
    return "".join(
        [_describe(name, metrics[name]) for name in metric_names if name in metrics]
        + [f"Counter: {n}\n  Value: {counters[n]}\n" for n in counter_names if n in counters]
    )


def _describe(name: str, metric: _source.Metric) -> str:
    show = _duration if name.endswith("Time") else _size if name.endswith("Data") else _number
    values = sorted(value for _, value in metric.latest)
    percentiles = "; ".join(f"{p}%={show(values[len(values) * p // 100])}" for p in _PERCENTILES)
    return (
        f"Metric: {name}\n  TotalSamples: {metric.samples}\n  Accumulator: {show(metric.total)}\n"
        f"  Percentiles: {percentiles}\n"
    )


def _number(value: float) -> str:
    return f"{value:.2f}"


def _duration(nanoseconds: int) -> str:
    text = ""
    for unit, length, digits in (("m", 60 * 10**9, 2), ("s", 10**9, 2), ("ms", 10**6, 3)):
        count, nanoseconds = divmod(nanoseconds, length)
        if count or text:
            text += f"{count:0{digits}}{unit}"
    return f"{text}{nanoseconds / 1000:07.3f}us"


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.2f}{('B', 'KB', 'MB', 'GB', 'TB')[power]}"
