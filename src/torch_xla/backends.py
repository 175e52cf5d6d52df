"""The precision of matrix products. The CPU plugin gives the highest, whichever is asked for."""

DEFAULT, HIGH, HIGHEST = _PRECISIONS = ("default", "high", "highest")

_precision = DEFAULT


def set_mat_mul_precision(precision: str) -> None:
    global _precision
    if precision not in _PRECISIONS:
        raise ValueError(f"expected a precision in {_PRECISIONS}, got {precision!r}")
    _precision = precision


def get_mat_mul_precision() -> str:
    return _precision
