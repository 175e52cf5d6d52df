"""The precision of float32 products. The CPU plugin gives the highest, whichever is asked for."""

from torch_pjrt import _C

DEFAULT, HIGH, HIGHEST = _PRECISIONS = ("default", "high", "highest")

_precision = DEFAULT


def set_mat_mul_precision(precision: str) -> None:
    """From now on it wins over PyTorch's own flags, for matmul and convolution alike."""
    global _precision
    if precision not in _PRECISIONS:
        raise ValueError(f"expected a precision in {_PRECISIONS}, got {precision!r}")
    _precision = precision
    _C.set_precision(_PRECISIONS.index(precision))


def get_mat_mul_precision() -> str:
    return _precision
