"""Times generation, token by token, against how fast memory can be read.

Each device has a process of its own, and they take turns. The tokens must agree at first, before
the rounding of bfloat16 can tell.
"""

import importlib
import multiprocessing
import statistics
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from typing import Any

import torch
from steps import print_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, ROUNDS = 48, 5


@cache
def model_on(device: str) -> Any:
    loader = importlib.import_module("transformers").AutoModelForCausalLM
    return loader.from_pretrained(MODEL).to(device)


def generate(device: str, cache_kind: str) -> tuple[float, list[int]]:
    """Seconds a token, and the tokens."""
    model, prompt = model_on(device), torch.arange(100, 116)[None].to(device)
    options = {
        "max_new_tokens": TOKENS,
        "min_new_tokens": TOKENS,
        "cache_implementation": cache_kind,
    }
    start = time.perf_counter()
    tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0].tolist()
    return (time.perf_counter() - start) / TOKENS, tokens[-TOKENS:]


def bytes_per_second(size: int) -> float:
    numbers = torch.ones(size // 4)
    return size / min(timeit.repeat(numbers.sum, number=1, repeat=20))


def main() -> None:
    spawn = multiprocessing.get_context("spawn")
    weight_bytes = sum(each.nbytes for each in model_on("cpu").parameters())
    rows = {}
    with ProcessPoolExecutor(1, spawn) as cpu, ProcessPoolExecutor(1, spawn) as xla:
        for kind in ("dynamic", "static"):
            times, bandwidths = [], []
            for _ in range(ROUNDS):
                theirs = cpu.submit(generate, "cpu", kind).result()
                ours = xla.submit(generate, "xla", kind).result()
                assert ours[1][:4] == theirs[1][:4], "the devices chose other tokens"
                times.append((theirs[0], ours[0]))
                bandwidths.append(bytes_per_second(weight_bytes))
            eager, lazy = map(statistics.median, zip(*times, strict=True))
            limit = statistics.median(bandwidths)
            share = f"{weight_bytes / lazy / limit:.0%} of {limit / 1e9:.0f} GB/s"
            rows[f"{kind} cache"] = [
                f"{1e3 * eager:.1f}",
                f"{1e3 * lazy:.1f}",
                f"{eager / lazy:.2f}x",
                share,
            ]
    print_table("Token, ms", ["eager", "lazy", "Speed", "Share of the bandwidth"], rows)


if __name__ == "__main__":
    main()
