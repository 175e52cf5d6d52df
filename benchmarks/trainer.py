"""Runs one model in one mode, in a process of its own."""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from models import Task, loss_of
from peers import PEERS

import torch_pjrt

MODES = ("eager", "fused", "inductor", "lazy", "openxla")
WARM_UP_STEPS = 5
# Lets the threads of the last turn stop spinning.
PAUSE = 0.05


class Trainer:
    def __init__(self, make_task: Callable[[], Task], mode: str) -> None:
        torch.manual_seed(0)
        task = make_task()
        device = "xla" if mode in ("lazy", "openxla") else "cpu"
        self._arguments = task.model.to(device), task.inputs.to(device), task.targets.to(device)
        options = {"fused": True} if mode in ("fused", "inductor") else {}
        self._optimizer = task.optimizer and task.optimizer(task.model.parameters(), **options)
        self._loss_of = (
            torch.compile(loss_of, backend=mode) if mode in ("inductor", "openxla") else loss_of
        )

    def step(self, batches: int = 1) -> torch.Tensor:
        """Without an optimizer, a step is inference."""
        if self._optimizer is None:
            with torch.no_grad():
                loss = self._loss_of(*self._arguments)
        else:
            self._optimizer.zero_grad()
            for _ in range(batches):
                loss = self._loss_of(*self._arguments)
                loss.backward()
                loss = loss.detach()
            self._optimizer.step()
        if loss.device.type == "xla":
            torch_pjrt.sync()
        return loss


class WarmUp(NamedTuple):
    seconds: float
    losses: list[float]


_step: Callable[[], Any]


def _start(make_task: Callable[[], Task], mode: str, cache: str) -> None:
    global _step
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    os.environ["TORCH_PJRT_EXECUTOR"] = "compile"  # The steady state, without waiting for it.
    os.environ.pop("XLA_PERSISTENT_CACHE_PATH", None)
    torch.manual_seed(0)
    _step = (PEERS[mode](make_task()) if mode in PEERS else Trainer(make_task, mode)).step


@contextlib.contextmanager
def worker(make_task: Callable[[], Task], mode: str) -> Iterator[ProcessPoolExecutor]:
    """It runs the functions below, and starts with empty caches."""
    # In one process, each library's threads would slow the other's.
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as cache,
        ProcessPoolExecutor(1, spawn, _start, (make_task, mode, cache)) as process,
    ):
        yield process


def warm_up() -> WarmUp:
    start = time.perf_counter()
    losses = [_step().item() for _ in range(WARM_UP_STEPS)]
    return WarmUp(time.perf_counter() - start, losses)


def seconds_per_step(steps: int) -> float:
    time.sleep(PAUSE)
    start = time.perf_counter()
    for _ in range(steps):
        loss = _step()
    loss.item()
    return (time.perf_counter() - start) / steps


def seconds_to_record() -> float:
    """The host's share of a step, while the device is idle."""
    samples = []
    for _ in range(7):
        start = time.perf_counter()
        loss = _step()
        samples.append(time.perf_counter() - start)
        loss.item()
    return statistics.median(samples)
