"""Reads a metrics report back."""

import re

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 1e-3, "us": 1e-6}
_MEGABYTES = {"B": 1e-6, "KB": 1e-3, "MB": 1, "GB": 1e3, "TB": 1e6}


def parse_metrics_report(report: str, dehumanize: bool = True) -> dict[str, float | str]:
    """Gives keys such as `CompileTime__Accumulator_sec` and `MarkStep__Value`.

    With `dehumanize` the values are numbers: seconds under `_sec`, and megabytes under `_mb`.
    """
    points: dict[str, float | str] = {}
    for name, body in re.findall(r"^(?:Metric|Counter): (.+)\n((?: +.*\n?)+)", report, re.M):
        fields = re.findall(r"(TotalSamples|Accumulator|Value): (\S+)", body)
        fields += [(f"Percentile_{p}", text) for p, text in re.findall(r"(\d+)%=([^;\s]+)", body)]
        for field, text in fields:
            number, suffix = _quantity(text)
            points[f"{name}__{field}{suffix}"] = number if dehumanize else text
    return points


def _quantity(text: str) -> tuple[float, str]:
    terms = re.findall(r"([\d.]+)([a-zA-Z]+)", text)
    for units, suffix in ((_SECONDS, "_sec"), (_MEGABYTES, "_mb")):
        if terms and all(unit in units for _, unit in terms):
            return sum(float(count) * units[unit] for count, unit in terms), suffix
    return int(text) if text.isdecimal() else float(text), ""
