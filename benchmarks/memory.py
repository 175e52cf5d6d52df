"""Peak memory, of stock PyTorch and of the xla device: in tensors, and in the whole process."""

import gc
import itertools
import math
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F
from models import TASKS, Task
from steps import print_table
from trainer import Trainer

from torch_pjrt import _C, device_module

# The optimizer's state exists from the second on.
STEPS = 3
BATCHES = (1, 4)


def eager_peak(make_task: Callable[[], Task], batches: int) -> int:
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        eager = Trainer(make_task, "eager")
        for _ in range(STEPS):
            eager.step(batches)
    assert profile.kineto_results is not None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(int(e.nbytes()) for e in events if e.name() == "[memory]"))


def xla_peak(make_task: Callable[[], Task], batches: int) -> int:
    _C.set_executor("compile")
    gc.collect()
    device_module.reset_peak_memory_stats()
    lazy = Trainer(make_task, "lazy")
    for _ in range(STEPS):
        lazy.step(batches)
    device_module.synchronize()
    return device_module.max_memory_allocated()


def evaluation_loop(device: str, scale: float) -> torch.Tensor:
    model = torch.nn.Sequential(torch.nn.Linear(1024, 256), torch.nn.ReLU()).to(device)
    total = torch.zeros((), device=device)
    with torch.no_grad():
        for _ in range(math.ceil(100 * scale)):
            total += model(torch.randn(256, 1024).to(device)).sum()
    return total


def long_attention(device: str, scale: float) -> torch.Tensor:
    """With a padding mask, forward and backward."""
    length = math.ceil(1024 * scale)
    x = torch.randn(2, 4, length, 64).to(device).requires_grad_()
    mask = (torch.arange(length) < torch.tensor([[length], [length // 2 + 1]])).to(device)
    F.scaled_dot_product_attention(x, x, x, mask[:, None, None]).square().sum().backward()
    assert x.grad is not None
    return x.grad.abs().sum()


def wide_convolutions(device: str, scale: float) -> torch.Tensor:
    """A filter of 1,025 taps over a signal, and one of 31 by 31 over an image."""
    layers = torch.nn.Conv1d(2, 8, 1025, padding=512), torch.nn.Conv2d(3, 8, 31, padding=15)
    inputs = torch.randn(2, 2, math.ceil(32_000 * scale)), torch.randn(2, 3, int(128 * scale), 128)
    total = torch.zeros((), device=device)
    for layer, x in zip(layers, inputs, strict=True):
        layer.to(device)(x.to(device)).square().mean().backward()
        assert layer.weight.grad is not None
        total += layer.weight.grad.abs().sum()
    return total


Job = Callable[[str, float], torch.Tensor]
JOBS: tuple[Job, ...] = evaluation_loop, long_attention, wide_convolutions


def status_mebibytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) / 1024 for line in lines if line.startswith(field))


def resident_growth(job: Job, device: str, scale: float) -> tuple[float, float]:
    """In MiB, with the job's result. A tiny run comes first, to load the libraries' code."""
    job(device, 0.02).item()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = status_mebibytes("VmRSS")
    torch.manual_seed(0)
    result = job(device, scale).item()
    return status_mebibytes("VmHWM") - before, result


def report_resident_growth() -> bool:
    """Returns whether each is within 1.25 times eager's plus 100 MiB."""
    rows, is_bounded = {}, True
    for job, scale in itertools.product(JOBS, (1, 10)):
        measured = []
        for device in ("cpu", "xla"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                measured.append(process.submit(resident_growth, job, device, scale).result())
        (eager, expected), (lazy, result) = measured
        torch.testing.assert_close(result, expected, rtol=1e-3, atol=0)
        rows[f"{job.__name__.replace('_', ' ')}, {scale}x"] = [f"{eager:.0f}", f"{lazy:.0f}"]
        is_bounded = is_bounded and lazy <= 1.25 * eager + 100
    print_table("Resident growth, MiB", ["eager", "lazy"], rows)
    return is_bounded


def main() -> None:
    rows = {
        name: [f"{peak(task, n) / 2**20:.1f}" for n in BATCHES for peak in (eager_peak, xla_peak)]
        for name, task in TASKS.items()
    }
    print_table("Peak, MiB", ["eager", "lazy", "eager, 4 batches", "lazy, 4 batches"], rows)
    if not report_resident_growth():
        sys.exit("the device grew by more than 1.25 times eager's growth plus 100 MiB")


if __name__ == "__main__":
    main()
