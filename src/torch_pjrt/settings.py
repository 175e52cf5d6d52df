"""Reads environment variables. A bad value is an error that names the variable."""

import os

Option = bool | int | float | str

_FLAGS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


def text(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def flag(name: str, default: bool) -> bool:
    value = text(name)
    if value is not None and value.lower() not in _FLAGS:
        raise ValueError(f"{name} must be one of {', '.join(_FLAGS)}, got {value!r}")
    return default if value is None else _FLAGS[value.lower()]


def integer(*names: str, least: int) -> int | None:
    """The value of the first of `names` that is set."""
    for name in names:
        if (value := text(name)) is not None:
            if not value.isdecimal() or int(value) < least:
                raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
            return int(value)
    return None


def options(name: str) -> dict[str, Option]:
    """Parses `key=value,key=value`."""
    parsed: dict[str, Option] = {}
    for item in filter(None, (text(name) or "").split(",")):
        key, separator, value = item.partition("=")
        if not separator:
            raise ValueError(f"{name} must look like key=value,key=value, but has {item!r}")
        parsed[key.strip()] = _option(value.strip())
    return parsed


def _option(value: str) -> Option:
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    for number in (int, float):
        try:
            return number(value)
        except ValueError:
            continue
    return value
