"""The most bytes of tensors at once: stock PyTorch's, and the xla device's with its scratch."""

import gc
import itertools
from collections.abc import Callable

import torch
from models import TASKS, Task
from steps import print_table
from trainer import Trainer

from torch_pjrt import device_module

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
    gc.collect()
    device_module.reset_peak_memory_stats()
    lazy = Trainer(make_task, "lazy")
    for _ in range(STEPS):
        lazy.step(batches)
    device_module.synchronize()
    return device_module.max_memory_allocated()


def main() -> None:
    rows = {
        name: [f"{peak(task, n) / 2**20:.1f}" for n in BATCHES for peak in (eager_peak, xla_peak)]
        for name, task in TASKS.items()
    }
    print_table("Peak, MiB", ["eager", "lazy", "eager, 4 batches", "lazy, 4 batches"], rows)


if __name__ == "__main__":
    main()
