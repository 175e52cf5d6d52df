import time

__all__ = ["RateTracker"]

_WEIGHT_OF_THE_PAST = 0.4


class RateTracker:
    """Counts things a second, such as examples."""

    def __init__(self, smooth_factor: float | None = None) -> None:
        self._weight = _WEIGHT_OF_THE_PAST if smooth_factor is None else smooth_factor
        self._start = self._last_reading = time.perf_counter()
        self._count = self._count_at_last_reading = 0.0
        self._rate: float | None = None

    def add(self, count: float) -> None:
        self._count += count

    def rate(self) -> float:
        """Since the last call, smoothed."""
        now = time.perf_counter()
        latest = _ratio(self._count - self._count_at_last_reading, now - self._last_reading)
        past = latest if self._rate is None else self._rate
        self._rate = self._weight * past + (1 - self._weight) * latest
        self._last_reading, self._count_at_last_reading = now, self._count
        return self._rate

    def global_rate(self) -> float:
        return _ratio(self._count, time.perf_counter() - self._start)


def _ratio(count: float, seconds: float) -> float:
    return count / seconds if seconds > 0 else 0.0
