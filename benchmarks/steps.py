"""Times a training step on the xla device beside stock PyTorch, in processes that take turns.

A time is the median over rounds, in milliseconds. A mode whose losses differ stops the run.
"""

import argparse
import contextlib
import functools
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.nn.functional as F
from models import TASKS

import torch_pjrt

MODES = ("eager", "fused", "inductor", "lazy", "openxla")
WARM_UP_STEPS = 5
ROUNDS = 5
SECONDS_PER_TURN = 0.3
# Lets the threads of the last turn stop spinning.
PAUSE = 0.05


def loss_of(model: torch.nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(inputs), targets)


class Trainer:
    def __init__(self, name: str, mode: str) -> None:
        torch.manual_seed(0)
        task = TASKS[name]()
        device = "xla" if mode in ("lazy", "openxla") else "cpu"
        self._arguments = task.model.to(device), task.inputs.to(device), task.targets.to(device)
        options = {"fused": True} if mode in ("fused", "inductor") else {}
        self._optimizer = task.optimizer(task.model.parameters(), **options)
        self._loss_of = (
            torch.compile(loss_of, backend=mode) if mode in ("inductor", "openxla") else loss_of
        )
        self.losses = [self.run(1) for _ in range(WARM_UP_STEPS)]

    def run(self, steps: int) -> float:
        for _ in range(steps):
            self._optimizer.zero_grad()
            loss = self._loss_of(*self._arguments)
            loss.backward()
            self._optimizer.step()
        return float(loss.detach())

    def seconds_per_step(self, steps: int) -> float:
        time.sleep(PAUSE)
        start = time.perf_counter()
        self.run(steps)
        torch_pjrt.wait()
        return (time.perf_counter() - start) / steps


@functools.lru_cache(maxsize=1)
def trainer_for(name: str, mode: str) -> Trainer:
    torch.compiler.reset()
    return Trainer(name, mode)


def losses(name: str, mode: str) -> list[float]:
    return trainer_for(name, mode).losses


def seconds(name: str, mode: str, steps: int) -> float:
    return trainer_for(name, mode).seconds_per_step(steps)


def compare(name: str, workers: dict[str, ProcessPoolExecutor]) -> list[float]:
    curves = [worker.submit(losses, name, mode).result() for mode, worker in workers.items()]
    torch.testing.assert_close(curves, curves[:1] * len(curves), rtol=1e-2, atol=1e-3)

    def turns(steps: int) -> list[float]:
        return [each.submit(seconds, name, mode, steps).result() for mode, each in workers.items()]

    steps = max(2, round(SECONDS_PER_TURN / turns(2)[0]))
    rounds = [turns(steps) for _ in range(ROUNDS)]
    return [1e3 * statistics.median(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    arguments = parser.parse_args()
    print(f"| Model | {' | '.join(arguments.modes)} |\n|---{'|--:' * len(arguments.modes)}|")
    speeds = []
    with contextlib.ExitStack() as stack:
        # In one process, each library's threads would slow the other's.
        spawn = multiprocessing.get_context("spawn")
        workers = {
            mode: stack.enter_context(ProcessPoolExecutor(1, spawn)) for mode in arguments.modes
        }
        for name in arguments.models:
            times = compare(name, workers)
            speeds.append([times[0] / each for each in times])
            print(f"| {name} | {' | '.join(f'{each:.1f}' for each in times)} |", flush=True)
    means = [f"{statistics.geometric_mean(each):.2f}x" for each in zip(*speeds, strict=True)]
    print(f"| Speed, geometric mean | {' | '.join(means)} |")


if __name__ == "__main__":
    main()
