"""The op that marks the edges of a pattern, which an export makes a `stablehlo.composite`."""

import json
from collections.abc import Mapping

from torch_xla import _ops

_ops.copying(
    "mark_tensor(Tensor x, str name, int pos, str id, bool is_input, Any? attr=None) -> Tensor"
)


def serialize_composite_attr(attr: Mapping[str, object] | None) -> str | None:
    """As text, which any tracer takes for a constant."""
    for name, value in (attr or {}).items():
        kinds = set(map(type, value)) if isinstance(value, list | tuple) else None
        is_list = kinds is not None and len(kinds) <= 1 and kinds <= {bool, int, float}
        if not isinstance(name, str) or not (is_list or isinstance(value, str | int | float)):
            raise ValueError(
                "expected attributes that are strings, numbers or lists of one kind of number, "
                f"got {name!r}: {value!r}"
            )
    return None if attr is None else json.dumps(dict(attr))


def deserialize_composite_attr(attr: str | None) -> dict[str, object] | None:
    return None if attr is None else dict(json.loads(attr))
