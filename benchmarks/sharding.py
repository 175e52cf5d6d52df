"""Measures fully_shard: its memory beside DDP's, and its speed beside stock FSDP2 with Gloo.

    torchrun --standalone --nproc-per-node 4 benchmarks/sharding.py memory
    torchrun --standalone --nproc-per-node 2 benchmarks/sharding.py speed

The model is a decoder of 54 million parameters, with AdamW. Each figure is the worst rank's.
"""

import argparse
import gc
import statistics
import time
import warnings
from collections.abc import Callable

import models
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from torch_pjrt import device_module

WARM_UP_STEPS, ROUNDS = 4, 7


def make_step(device: str, is_sharded: bool, sequences: int) -> Callable[[], float]:
    torch.manual_seed(0)
    task = models.decoder((sequences, 128), vocabulary=3072, width=512, heads=8, depth=16)
    model = task.model
    if is_sharded:
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        for module in (*(m for m in model.children() if isinstance(m, models.Residual)), model):
            fully_shard(module, mesh=mesh)
    else:
        model = DistributedDataParallel(model.to(device))
    assert task.optimizer is not None
    optimizer = task.optimizer(model.parameters())

    def step() -> float:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(task.inputs.to(device)), task.targets.to(device))
        loss.backward()
        optimizer.step()
        return loss.item()

    for _ in range(WARM_UP_STEPS):
        step()
    return step


def worst(figures: list[float]) -> list[float]:
    tensor = torch.tensor(figures)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def peak_mebibytes(is_sharded: bool, sequences: int) -> float:
    gc.collect()
    step = make_step("xla", is_sharded, sequences)
    device_module.reset_peak_memory_stats()
    step()
    return device_module.max_memory_allocated() / 2**20


def memory(sequences: int) -> str:
    sharded, whole = worst([peak_mebibytes(each, sequences) for each in (True, False)])
    return f"peak: DDP {whole:.0f} MiB, fully_shard {sharded:.0f} MiB, {sharded / whole:.0%}"


def speed(sequences: int) -> str:
    steps = [make_step(device, True, sequences) for device in ("cpu", "xla")]
    samples: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        losses = []
        for step, seconds in zip(steps, samples, strict=True):
            dist.barrier()
            start = time.perf_counter()
            losses.append(step())
            seconds.append(time.perf_counter() - start)
        torch.testing.assert_close(*losses, rtol=1e-2, atol=1e-2)
    gloo, xla = worst([1000 * statistics.median(seconds) for seconds in samples])
    return f"step: Gloo {gloo:.0f} ms, xla {xla:.0f} ms, {gloo / xla:.2f} times as fast"


def main() -> None:
    parser = argparse.ArgumentParser(description="Measures fully_shard.")
    parser.add_argument("figure", choices=("memory", "speed"))
    parser.add_argument("--sequences", type=int, default=1, help="of 128 tokens, on each rank")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*returned a view tensor")  # Nothing writes to it.
    dist.init_process_group("cpu:gloo,xla:xla")
    line = {"memory": memory, "speed": speed}[options.figure](options.sequences)
    if dist.get_rank() == 0:
        print(line)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
