"""Times collectives on the xla backend beside Gloo, call by call in the same processes.

    torchrun --standalone --nproc-per-node 2 benchmarks/collectives.py

A time is the slowest rank's median for one call, launched and waited for, in microseconds.
"""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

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
    medians = torch.tensor([1e6 * statistics.median(times) for times in samples])
    dist.all_reduce(medians, dist.ReduceOp.MAX)
    return medians.tolist()


def main() -> None:
    dist.init_process_group("cpu:gloo,xla:xla")
    torch.manual_seed(dist.get_rank())
    times = {
        f"{name}, {size}": compare(call, count, repeats)
        for size, (count, repeats) in SIZES.items()
        for name, call in CALLS.items()
    }
    if dist.get_rank() == 0:
        print("| Call | Gloo | xla | Ratio |\n|---|--:|--:|--:|")
        for case, (gloo, xla) in times.items():
            print(f"| {case} | {gloo:,.0f} | {xla:,.0f} | {gloo / xla:.1f} |")
        mean = statistics.geometric_mean(gloo / xla for gloo, xla in times.values())
        print(f"| Geometric mean | | | {mean:.1f} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
