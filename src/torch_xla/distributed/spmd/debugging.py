"""Draws which devices hold which tiles of a tensor's first two axes. It needs `rich`."""

import math
import re
from typing import Any

import numpy as np
import torch

from torch_xla import _XLAC, runtime

_TILED = re.compile(r"\{devices=\[([\d,]+)\]([\d,]+)( last_tile_dim_replicate)?\}")
_COLORS = ("blue", "green", "red", "magenta", "cyan", "dark_orange", "purple", "grey37")


def _devices_by_tile(sharding: str) -> list[list[list[int]]]:
    if sharding in ("", "{replicated}"):
        return [[list(range(runtime.global_runtime_device_count()))]]
    if (match := _TILED.fullmatch(sharding)) is None:
        raise ValueError(f"expected a sharding such as {{devices=[2,1]0,1}}, got {sharding!r}")
    tiles, ids = ([int(number) for number in match[i].split(",")] for i in (1, 2))
    if math.prod(tiles) != len(ids):
        raise ValueError(f"expected {math.prod(tiles)} devices in {sharding!r}, got {len(ids)}")
    rows, columns, *_ = (*(tiles[:-1] if match[3] else tiles), 1, 1)
    return np.reshape(ids, (rows, columns, -1)).tolist()  # type: ignore[no-any-return]


def visualize_sharding(
    sharding: str,
    use_color: bool = True,
    scale: float = 1.0,
    min_width: int = 9,
    max_width: int = 80,
) -> Any:
    """Prints a table, and returns it."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = _devices_by_tile(sharding)
    table = Table(show_header=False, show_lines=True, padding=(round(scale), 1))
    for _ in grid[0]:
        table.add_column(justify="center", min_width=round(min_width * scale))

    def cell(devices: list[int]) -> Text:
        style = f"white on {_COLORS[devices[0] % len(_COLORS)]}" if use_color else ""
        return Text(f"{runtime.device_type()} {devices}", style)

    for row in grid:
        table.add_row(*map(cell, row))
    Console(width=max_width).print(table)
    return table


def visualize_tensor_sharding(t: torch.Tensor, **kwargs: Any) -> Any:
    return visualize_sharding(_XLAC._get_xla_sharding_spec(t), **kwargs)
