"""Times a step on the xla device beside stock PyTorch, in processes that take turns.

A time is the median over rounds. A mode whose losses differ stops the run.
"""

import argparse
import contextlib
import math
import statistics
import timeit
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import chart
import torch
import trainer
from architectures import INFERENCE, TRAINING
from models import PRETRAINED, TASKS, Task, minilm
from peers import PEERS
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

ROUNDS = 7
SECONDS_PER_TURN = 0.3
#: The models of each, and their modes.
SUITES: dict[str, tuple[Mapping[str, Callable[[], Task]], str]] = {
    "reference": (TASKS, "eager fused inductor jax lazy openxla"),
    "training": (TRAINING, "fused lazy"),
    "inference": (INFERENCE, "eager lazy"),
    "pretrained": (PRETRAINED, "eager lazy"),
    "encoder": ({"all-MiniLM-L6-v2 inference": minilm}, "eager onnxruntime lazy"),
}


class Times(NamedTuple):
    """In seconds, one for each mode."""

    step: list[float]
    warm_up: list[float]


def compare(make_task: Callable[[], Task], modes: Sequence[str]) -> Times:
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(trainer.worker(make_task, mode)) for mode in modes]
        warm_ups = [worker.submit(trainer.warm_up).result() for worker in workers]
        curves = [each.losses for each in warm_ups]
        torch.testing.assert_close(curves, curves[:1] * len(curves), rtol=1e-2, atol=1e-3)

        def turns(steps: int) -> list[float]:
            return [each.submit(trainer.seconds_per_step, steps).result() for each in workers]

        steps = max(1, round(SECONDS_PER_TURN / turns(1)[0]))
        rounds = [turns(steps) for _ in range(ROUNDS)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    return Times(medians, [each.seconds for each in warm_ups])


def operations_in_convolution_backward(
    gradient: torch.Size, x: torch.Size, weight: torch.Size, *options: Any, out_shape: object
) -> int:
    """PyTorch's own count of the weight's gradient takes no account of groups."""
    *_, transposed, _, _, wanted = options
    forward = 2 * math.prod(x if transposed else gradient) * math.prod(weight[1:])
    return forward * int(wanted[0] + wanted[1])


def operations_in_step(make_task: Callable[[], Task]) -> int:
    eager = trainer.Trainer(make_task, "eager")
    counts = {torch.ops.aten.convolution_backward: operations_in_convolution_backward}
    # The counter knows neither the CPU's fused attention nor oneDNN's LSTM.
    with (
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        FlopCounterMode(display=False, custom_mapping=counts) as counter,
    ):
        eager.step()
    return int(counter.get_total_flops())


def peak_operations_per_second(size: int = 1536) -> float:
    """The best rate of a square product, by either library."""

    def fastest(x: torch.Tensor) -> float:
        return min(timeit.repeat(lambda: (x @ x)[0, 0].item(), number=1, repeat=20))

    x = torch.randn(size, size)
    return 2 * size**3 / min(fastest(x), fastest(x.to("xla")))


def print_table(title: str, columns: Sequence[str], rows: Mapping[str, Sequence[str]]) -> None:
    print(f"\n| {title} | {' | '.join(columns)} |\n|---{'|--:' * len(columns)}|")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def report(tasks: Mapping[str, Callable[[], Task]], modes: list[str], picture: Path | None) -> None:
    times = {name: compare(make_task, modes) for name, make_task in tasks.items()}
    speeds = {name: [each.step[0] / step for step in each.step] for name, each in times.items()}
    means = [statistics.geometric_mean(each) for each in zip(*speeds.values(), strict=True)]
    peak = peak_operations_per_second()
    steps = {}
    for name, each in times.items():
        share = operations_in_step(tasks[name]) / each.step[-1] / peak
        steps[name] = [*(f"{1e3 * step:,.1f}" for step in each.step), f"{share:.0%}"]
    steps["Speed, geometric mean"] = [*(f"{mean:.2f}x" for mean in means), ""]
    print_table("Step, ms", [*modes, f"{modes[-1]}'s share of {peak / 1e9:.0f} GFLOP/s"], steps)
    warm_ups = {name: [f"{s:.1f}" for s in each.warm_up] for name, each in times.items()}
    print_table("Warm-up, s", modes, warm_ups)
    if picture:
        picture.write_text(chart.bars(modes, speeds | {"geometric mean": means}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", choices=SUITES, default="reference")
    parser.add_argument("--modes", nargs="+", choices=[*trainer.MODES, *PEERS])
    parser.add_argument("--models", nargs="+", help="some of the suite's")
    parser.add_argument("--chart", type=Path, help="where to draw the speeds, as SVG")
    arguments = parser.parse_args()
    tasks, modes = SUITES[arguments.suite]
    chosen = {name: tasks[name] for name in arguments.models or tasks}
    report(chosen, arguments.modes or modes.split(), arguments.chart)


if __name__ == "__main__":
    main()
