"""Times training steps on the xla device beside PyTorch's own CUDA, eager and under Inductor.

    python benchmarks/accelerator.py decoder   # or resnet50, bert, gpt2, llama

Each mode has a process of its own, so that it has the whole GPU. Nothing is downloaded.
`--peer cpu --small` tries this script where there is no GPU.
"""

import argparse
import importlib
import math
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
from models import ADAMW, Residual, Task, decoder, loss_of
from torch import nn

STEPS_IN_ROUND, ROUNDS = 5, 5


class Timing(NamedTuple):
    first_steps: float
    step: float
    loss: float


def resnet50(batch: int, side: int) -> Task:
    def normed(before: int, after: int, size: int, stride: int = 1) -> nn.Module:
        convolution = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(after))

    layers, before = [normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride, after = 2 if block == 0 and width != 64 else 1, 4 * width
            inner = normed(before, width, 1), nn.ReLU(), normed(width, width, 3, stride), nn.ReLU()
            shortcut = normed(before, after, 1, stride) if block == 0 else None
            layers += [Residual(*inner, normed(width, after, 1), shortcut=shortcut), nn.ReLU()]
            before = after
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(before, 1000))
    images, labels = torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))
    return Task(model, images, labels, lambda weights: torch.optim.SGD(weights, 1e-4, 0.9))


class Padded(nn.Module):
    """A model from Transformers, with its default dropout. Token 0 pads."""

    def __init__(self, kind: str, name: str, **sizes: int) -> None:
        super().__init__()
        library = importlib.import_module("transformers")
        config = library.AutoConfig.for_model(name, use_cache=False, **sizes)
        self.model = getattr(library, f"AutoModelFor{kind}").from_config(config)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return torch.flatten(self.model(tokens, attention_mask=tokens != 0).logits, 0, 1)


def on_padded_text(model: Padded, batch: int, length: int) -> Task:
    tokens, targets = torch.randint(1, 30000, (2, batch, length))
    is_text = torch.arange(length) < torch.randint(length // 2, length + 1, (batch, 1))
    # At a higher rate BERT's loss leaps in some early step, and dropout decides which.
    return Task(model, tokens * is_text, targets.flatten().clone(), partial(ADAMW, lr=5e-5))


def task_named(name: str, is_small: bool) -> Task:
    if name == "resnet50":
        return resnet50(4, 32) if is_small else resnet50(128, 224)
    if name == "decoder":
        return (
            decoder((2, 64), 99, 32, 2, 1) if is_small else decoder((8, 1024), 50304, 768, 12, 12)
        )
    sizes = {"num_hidden_layers": 1 if is_small else 12}
    if name == "llama":
        sizes |= {"hidden_size": 1024, "intermediate_size": 2816}
        sizes |= {"num_attention_heads": 16, "num_key_value_heads": 4}
    kind, shape = ("MaskedLM", (32, 256)) if name == "bert" else ("CausalLM", (8, 1024))
    return on_padded_text(Padded(kind, name, **sizes), *((2, 8) if is_small else shape))


def measure(name: str, is_small: bool, device: str, is_compiled: bool) -> Timing:
    torch.manual_seed(0)
    task = task_named(name, is_small)
    model, inputs, targets = task.model.to(device), task.inputs.to(device), task.targets.to(device)
    assert task.optimizer is not None
    optimizer = task.optimizer(model.parameters())
    forward = torch.compile(loss_of) if is_compiled else loss_of

    def run_round() -> tuple[float, float]:
        start = time.perf_counter()
        for _ in range(STEPS_IN_ROUND):
            with torch.autocast(device, torch.bfloat16):
                loss = forward(model, inputs, targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if device == "xla":
                importlib.import_module("torch_pjrt").sync()
        value = loss.item()
        return time.perf_counter() - start, value

    first, loss = run_round()
    step = statistics.median(run_round()[0] for _ in range(ROUNDS)) / STEPS_IN_ROUND
    return Timing(first, step, loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["decoder", "resnet50", "bert", "gpt2", "llama"])
    parser.add_argument("--peer", default="cuda")
    parser.add_argument("--small", action="store_true")
    given = parser.parse_args()
    modes = {"eager": (given.peer, False), "xla": ("xla", False), "Inductor": (given.peer, True)}
    print(f"| {given.model} | First {STEPS_IN_ROUND} steps, s | Step, ms | Speed | Loss |")
    print("|---|--:|--:|--:|--:|")
    timings: list[Timing] = []
    for mode, how in modes.items():
        # The peers run without this package.
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = str(int(mode == "xla"))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            timings.append(process.submit(measure, given.model, given.small, *how).result())
        first, step, loss = timings[-1]
        speed = timings[0].step / step
        print(f"| {mode} | {first:.1f} | {1e3 * step:.1f} | {speed:.2f} | {loss:.3f} |", flush=True)
    if not all(math.isclose(each.loss, timings[0].loss, rel_tol=0.05) for each in timings):
        raise SystemExit("The losses differ, so these times are not to be believed.")


if __name__ == "__main__":
    main()
