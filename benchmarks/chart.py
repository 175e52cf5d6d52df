"""Draws speeds as groups of bars, in SVG."""

import math
from collections.abc import Mapping, Sequence

COLORS = {
    "eager": "#c9ced6",
    "fused": "#9aa3b0",
    "inductor": "#5f6b7a",
    "jax": "#d9a441",
    "onnxruntime": "#d9a441",
    "lazy": "#5aa9e6",
    "openxla": "#1b63ad",
}
LEFT, TOP, PLOT_HEIGHT = 36, 56, 220


def _text(x: float, y: float, words: str, anchor: str = "middle", size: int = 12) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" font-size="{size}">{words}</text>'


def _box(x: float, y: float, width: float, height: float, color: str) -> str:
    return (
        f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{color}"/>'
    )


def bars(modes: Sequence[str], speeds: Mapping[str, Sequence[float]]) -> str:
    """Each speed is a multiple of the first mode's."""
    highest = math.ceil(max(max(each) for each in speeds.values()))
    group_width = max(26 * len(modes), 96)
    width, floor = LEFT + group_width * len(speeds), TOP + PLOT_HEIGHT
    unit, bar = PLOT_HEIGHT / highest, (group_width - 20) / len(modes)
    parts = [
        _box(0, 0, width, floor + 28, "white"),
        _text(LEFT, 18, f"Steps a second, as a multiple of {modes[0]}'s", "start", 14),
    ]
    for i, mode in enumerate(modes):
        key = LEFT + 90 * i
        parts += [_box(key, 28, 12, 12, COLORS[mode]), _text(key + 16, 38, mode, "start")]
    for level in range(highest + 1):
        y = floor - level * unit
        parts += [_box(LEFT, y, width, 1, "#e3e6ea"), _text(LEFT - 6, y + 4, f"{level}x", "end")]
    for group, (name, values) in enumerate(speeds.items()):
        start = LEFT + group * group_width
        parts.append(_text(start + group_width / 2, floor + 18, name))
        for i, (mode, value) in enumerate(zip(modes, values, strict=True)):
            x, y = start + 10 + i * bar, floor - value * unit
            parts.append(_box(x, y, bar - 2, value * unit, COLORS[mode]))
            parts.append(_text(x + bar / 2 - 1, y - 3, f"{value:.1f}", size=10))
    size = f'width="{width}" height="{floor + 28}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif">'
    return "\n".join([opening, *parts, "</svg>\n"])
