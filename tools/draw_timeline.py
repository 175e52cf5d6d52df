"""Profiles four training steps on two ranks, and draws rank 0's trace as docs/timeline.svg."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import torch_pjrt

PICTURE = Path(__file__).parents[1] / "docs" / "timeline.svg"
WIDTH, MARGIN, ROW_HEIGHT, LETTER_WIDTH = 960, 130, 34, 6.4
# Each row's title, and the colour of the spans whose names start with these words.
ROWS = {
    "your thread": {"step": "#d9d9d9"},
    "its waits": {"xla: wait for the device": "#f4c7c3"},
    "its transfers": {"xla: upload": "#8e6bbf", "xla: download": "#8e6bbf"},
    "xla recording": {"xla: record": "#c6dafc"},
    "xla device": {"xla: run": "#b7e1cd", "xla: compile": "#fce8b2"},
    "xla collectives": {"xla: wait for all_reduce": "#e8833a"},
}


def train(rank: int, trace: Path) -> None:
    dist.init_process_group("xla")
    layers = [nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU()]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to("xla"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(rows: int) -> torch.Tensor:
        with torch.profiler.record_function("step"):
            optimizer.zero_grad()
            loss: torch.Tensor = model(torch.randn(rows, 1024).to("xla")).square().mean()
            loss.backward()
            optimizer.step()
        return loss

    for _ in range(4):
        step(512).item()
    with torch.profiler.profile() as profile:
        dist.barrier()
        for rows in (512, 512, 512, 300):
            loss = step(rows)
        loss.item()
    if rank == 0:
        profile.export_chrome_trace(str(trace))


def draw(events: list[dict[str, Any]]) -> str:
    start = min(event["ts"] for event in events if event["name"] == "step")
    spans = [
        (row, colour, event)
        for row, colours in enumerate(ROWS.values())
        for words, colour in colours.items()
        for event in events
        if event["name"].startswith(words) and event["ts"] >= start
    ]
    length = max(event["ts"] + event["dur"] for *_, event in spans) - start
    scale, bottom = (WIDTH - MARGIN - 50) / length, ROW_HEIGHT * len(ROWS) + 10
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    parts += [text(8, ROW_HEIGHT * row + 27, title) for row, title in enumerate(ROWS)]
    for milliseconds in range(0, int(length / 1000), 100 * int(length / 1e6 + 1)):
        x = MARGIN + 1000 * milliseconds * scale
        parts.append(f'<path d="M{x:.1f} 6V{bottom}" stroke="#e6e6e6"/>')
        parts.append(text(x - 4, bottom + 14, f"{milliseconds} ms"))
    for row, colour, event in spans:
        x, y = MARGIN + (event["ts"] - start) * scale, ROW_HEIGHT * row + 10
        width, label = max(event["dur"] * scale, 1.5), event["name"].removeprefix("xla: ")
        parts.append(
            f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="24" fill="{colour}" '
            f'stroke="#666" stroke-width="0.4"/>'
        )
        if width > LETTER_WIDTH * len(label) + 6:
            parts.append(text(x + 4, y + 17, label))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 24}" '
        'font-family="sans-serif" font-size="12">\n' + "\n".join(parts) + "\n</svg>\n"
    )


def text(x: float, y: float, words: str) -> str:
    return f'<text x="{x:.1f}" y="{y}">{words}</text>'


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        torch_pjrt.launch(train, (trace,), processes=2)
        events = json.loads(trace.read_text())["traceEvents"]
    PICTURE.write_text(draw([event for event in events if event["ph"] == "X"]))


if __name__ == "__main__":
    main()
