"""Makes the wheel require the torch that it is built against, whose C++ ABI it depends on."""

from collections.abc import Mapping
from importlib.metadata import version


def dynamic_metadata(
    settings: Mapping[str, list[str]], project: Mapping[str, object]
) -> dict[str, list[str]]:
    release = version("torch").partition("+")[0]
    return {"dependencies": [f"torch=={release}", *settings["others"]]}


def dynamic_wheel(settings: Mapping[str, list[str]]) -> dict[str, bool]:
    """A wheel may be built from an sdist against another torch."""
    return {"dependencies": True}
