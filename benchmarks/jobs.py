"""Times whole jobs, written as people write them, on the CPU and on the xla device.

Each run has a new process and empty caches. Its time covers the move to the device, loading the
plugin, and every compilation, but not the imports or the weights. A job whose result differs from
the CPU's stops the run.
"""

import argparse
import importlib
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch
import torch._dynamo  # Optimizers import it, which would add a second to both sides.
import torch.nn.functional as F
from models import decoder, small_convnet
from steps import print_table
from torch import Tensor, nn

#: A job is a function that prepares it, and returns the part to be timed.
Timed = Callable[[str], float]


def train(model: nn.Module, device: str, losses: Callable[[], Tensor], steps: int) -> float:
    """Returns the mean loss."""
    optimizer, total = torch.optim.AdamW(model.to(device).parameters(), 3e-4), 0.0
    for _ in range(steps):
        optimizer.zero_grad()
        loss = losses()
        loss.backward()
        optimizer.step()
        total += loss.item()
    return total / steps


def changing_lengths() -> Timed:
    model = decoder((1, 1), vocabulary=2048, width=256, heads=4, depth=4).model

    def loss(device: str) -> Tensor:
        tokens = torch.randint(2048, (8, int(torch.randint(16, 128, ())))).to(device)
        return F.cross_entropy(model(tokens), tokens.roll(1, 1).flatten())

    return lambda device: train(model, device, lambda: loss(device), 40)


def fixed_shapes() -> Timed:
    model = small_convnet().model

    def loss(device: str) -> Tensor:
        images, labels = torch.randn(128, 1, 28, 28), torch.randint(10, (128,))
        return F.cross_entropy(model(images.to(device)), labels.to(device))

    return lambda device: train(model, device, lambda: loss(device), 400)


def generation() -> Timed:
    loader = importlib.import_module("transformers").AutoModelForCausalLM
    model = loader.from_pretrained("distilbert/distilgpt2")

    def run(device: str) -> float:
        model.to(device)
        prompts = [torch.randint(5000, (1, length)).to(device) for length in (7, 33, 90)]
        options = {"max_new_tokens": 40, "min_new_tokens": 40, "pad_token_id": 0}
        return float(sum(model.generate(each, **options).sum().item() for each in prompts))

    return run


def routed_experts() -> Timed:
    experts = [nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256)) for _ in range(6)]

    def loss(device: str) -> Tensor:
        x = torch.randn(1024, 256).to(device)
        chosen = x[:, :6].argmax(1)
        parts = [expert(x[chosen == i]) - x[chosen == i] for i, expert in enumerate(experts)]
        return torch.cat(parts).square().mean()

    return lambda device: train(nn.ModuleList(experts), device, lambda: loss(device), 100)


def packed_sequences() -> Timed:
    layer = nn.GRU(64, 128, bidirectional=True)

    def loss(device: str) -> Tensor:
        lengths = torch.randint(5, 80, (16,))
        x = torch.randn(80, 16, 64).to(device)
        _, state = layer(nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
        return F.mse_loss(state[..., :64], x[:2])

    return lambda device: train(layer, device, lambda: loss(device), 40)


def frequent_reads() -> Timed:
    """A controller that acts on each of its tiny network's answers."""
    model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1), nn.Tanh())

    @torch.no_grad()
    def run(device: str) -> float:
        model.to(device)
        state = [0.5, 0.1, -0.3, 0.2]
        for _ in range(30_000):
            state = [*state[1:], model(torch.tensor(state, device=device)).item()]
        return sum(state)

    return run


JOBS = changing_lengths, fixed_shapes, generation, routed_experts, packed_sequences, frequent_reads


def measure(job: Callable[[], Timed], device: str) -> tuple[float, float]:
    """Returns the seconds and the result."""
    os.environ.pop("XLA_PERSISTENT_CACHE_PATH", None)
    torch.manual_seed(0)
    run = job()
    start = time.perf_counter()
    result = run(device)
    return time.perf_counter() - start, result


def compare(job: Callable[[], Timed], rounds: int) -> list[float]:
    """The median seconds on each device."""
    seconds: dict[str, list[float]] = {"cpu": [], "xla": []}
    results = []
    for device in list(seconds) * rounds:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            took, result = process.submit(measure, job, device).result()
        seconds[device].append(took)
        results.append(result)
    torch.testing.assert_close(results, results[:1] * len(results), rtol=1e-2, atol=1e-4)
    return [statistics.median(each) for each in seconds.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each job on each device")
    rounds = parser.parse_args().rounds
    times = {job.__name__.replace("_", " "): compare(job, rounds) for job in JOBS}
    rows = {name: [f"{a:.1f}", f"{b:.1f}", f"{a / b:.2f}x"] for name, (a, b) in times.items()}
    mean = statistics.geometric_mean(eager / ours for eager, ours in times.values())
    rows["Geometric mean"] = ["", "", f"{mean:.2f}x"]
    print_table("Whole job, s", ["eager", "xla", "Speed"], rows)


if __name__ == "__main__":
    main()
