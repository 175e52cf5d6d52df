"""Times collectives and DDP steps on the xla backend beside Gloo, by turns in the same processes.

    torchrun --standalone --nproc-per-node 2 benchmarks/collectives.py

A time is the slowest rank's median for one call, launched and waited for, in microseconds.
"""

import statistics
import time
import timeit
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist
from models import TASKS, Task, loss_of
from torch.nn.parallel import DistributedDataParallel
from trainer import WARM_UP_STEPS

import torch_pjrt

SIZES = {"1 KiB": (2**8, 200), "1 MiB": (2**18, 50), "64 MiB": (2**24, 5)}  # Floats, repeats.
ROUNDS = 3

Call = Callable[[torch.Tensor, torch.Tensor], object]
CALLS: dict[str, Call] = {
    "all_reduce": lambda whole, _: dist.all_reduce(whole, dist.ReduceOp.MAX),
    "broadcast": lambda whole, _: dist.broadcast(whole, 0),
    "all_gather": dist.all_gather_single,
    "reduce_scatter": lambda whole, part: dist.reduce_scatter_single(part, whole),
}


def seconds(call: Call, whole: torch.Tensor, part: torch.Tensor) -> float:
    start = time.perf_counter()
    call(whole, part)
    if whole.device.type == "xla":
        torch_pjrt.sync(wait=True)
    return time.perf_counter() - start


def compare(call: Call, count: int, repeats: int) -> list[float]:
    share = count // dist.get_world_size()
    on_cpu = [torch.randint(100, (n,)).float() for n in (share * dist.get_world_size(), share)]
    on_xla = [tensor.to("xla") for tensor in on_cpu]
    samples: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        for times, tensors in zip(samples, (on_cpu, on_xla), strict=True):
            times += [seconds(call, *tensors) for _ in range(repeats)]
    torch.testing.assert_close([tensor.cpu() for tensor in on_xla], on_cpu)
    return slowest_medians(samples)


def slowest_medians(samples: Iterable[Sequence[float]]) -> list[float]:
    medians = torch.tensor([1e6 * statistics.median(times) for times in samples])
    dist.all_reduce(medians, dist.ReduceOp.MAX)
    return medians.tolist()


def compare_ddp(name: str) -> list[float]:
    steps, samples = [], []
    for device in ("cpu", "xla"):
        torch.manual_seed(0)
        steps.append(ddp_step(TASKS[name](), device))
    for _ in range(WARM_UP_STEPS + 3 * ROUNDS):
        samples.append([timeit.timeit(step, number=1) for step in steps])
    torch.testing.assert_close(steps[1](), steps[0](), rtol=1e-2, atol=1e-3)
    return slowest_medians(zip(*samples[WARM_UP_STEPS:], strict=True))


def ddp_step(task: Task, device: str) -> Callable[[], float]:
    model = DistributedDataParallel(task.model.to(device), gradient_as_bucket_view=True)
    inputs, targets = task.inputs.roll(dist.get_rank(), 0).to(device), task.targets.to(device)
    assert task.optimizer is not None
    optimizer = task.optimizer(model.parameters())

    def step() -> float:
        optimizer.zero_grad()
        loss = loss_of(model, inputs, targets)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def main() -> None:
    dist.init_process_group("cpu:gloo,xla:xla")
    torch.manual_seed(dist.get_rank())
    times = {
        f"{name}, {size}": compare(call, count, repeats)
        for size, (count, repeats) in SIZES.items()
        for name, call in CALLS.items()
    }
    steps = {name: compare_ddp(name) for name in ("mlp", "decoder")}
    if dist.get_rank() == 0:
        print("| Call | Gloo | xla | Ratio |\n|---|--:|--:|--:|")
        for case, (gloo, xla) in times.items():
            print(f"| {case} | {gloo:,.0f} | {xla:,.0f} | {gloo / xla:.1f} |")
        mean = statistics.geometric_mean(gloo / xla for gloo, xla in times.values())
        print(f"| Geometric mean | | | {mean:.1f} |")
        for name, (gloo, xla) in steps.items():
            print(f"| DDP step, {name} | {gloo:,.0f} | {xla:,.0f} | {gloo / xla:.1f} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
