"""Trains a small byte-level language model with DDP and gradient accumulation.

    torchrun --standalone --nproc-per-node 2 examples/train_language_model.py
    torchrun --standalone --nproc-per-node 2 examples/train_language_model.py --device cpu

This is plain PyTorch: only the device's name and the last two lines of the report are about XLA.
"""

import argparse
import contextlib
import io
import math
import os
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import charset_normalizer
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

CONTEXT, WIDTH, HEADS, DEPTH = 64, 128, 4, 3
HELD_OUT_SHARE = 0.05
UNTIMED_STEPS = 5  # Compilation is over by then.
# Given all code pages to choose from, charset-normalizer often takes Latin-1 for one of its kin.
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.feed(x))


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH) * 0.1)
        nn.init.normal_(self.bytes.weight, std=0.1)
        self.layers = nn.Sequential(
            *(Block() for _ in range(DEPTH)), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.layers(self.bytes(tokens) + self.positions)
        return logits


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, got {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Trains a small byte-level language model.",
        epilog="Any plain text will do, such as a book from https://www.gutenberg.org.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="to train on, in place of Python's documentation")
    add("--encoding", help="of the text; Unicode and Latin-1 are detected")
    add("--device", choices=("xla", "cpu"), default="xla", help="where to train")
    add("--steps", type=positive, default=900, help="of the optimizer")
    add("--batch", type=positive, default=8, help="sequences in a micro-batch")
    add("--accumulate", type=positive, default=2, help="micro-batches in a step")
    add("--learning-rate", type=float, default=4e-3, help="AdamW's, at its peak")
    add("--seed", type=int, default=0, help="of the weights and the batches")
    return parser.parse_args()


def read_text(path: Path, encoding: str | None) -> str:
    """Every kind of line end becomes "\\n"."""
    try:
        if encoding:
            text = path.read_text(encoding)
        else:
            text = str(charset_normalizer.from_path(path, cp_isolation=ENCODINGS).best() or "")
    except OSError as error:
        raise SystemExit(f"cannot read {path}: {error.strerror}") from error
    except (UnicodeError, LookupError) as error:
        raise SystemExit(f"cannot decode {path} as {encoding}: {error}") from error
    if not text or "\0" in text:
        raise SystemExit(f"found no text in {path}; if there is some, name its --encoding")
    return io.StringIO(text, newline=None).read()


def split_text(path: Path | None, encoding: str | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The bytes of UTF-8 to train on, and those held out."""
    text = (read_text(path, encoding) if path else "\n".join(topics.values())).encode()
    held_out = max(int(len(text) * HELD_OUT_SHARE), CONTEXT + 1)
    if len(text) < 2 * held_out:
        raise SystemExit(f"{path} has {len(text)} bytes of text, but {2 * held_out} are needed")
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    return data[:-held_out], data[-held_out:]


def sample_windows(data: torch.Tensor, count: int, generator: torch.Generator) -> torch.Tensor:
    windows = data.unfold(0, CONTEXT + 1, 1)
    return windows[torch.randint(len(windows), (count,), generator=generator)].long()


def loss_of(model: nn.Module, windows: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def mean_over_ranks(losses: list[torch.Tensor]) -> float:
    total = torch.tensor(sum(loss.item() for loss in losses) / len(losses))
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def train(model: DistributedDataParallel, data: torch.Tensor, options: argparse.Namespace) -> float:
    """Returns the tokens that all ranks together trained on in a second."""
    optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min((step + 1) / 30, 0.55 + 0.45 * math.cos(math.pi * step / options.steps)),
    )
    generator = torch.Generator().manual_seed(options.seed + dist.get_rank())
    untimed = min(UNTIMED_STEPS, options.steps - 1)
    losses: list[torch.Tensor] = []
    progress = tqdm(range(options.steps), "training", unit="step", disable=dist.get_rank() != 0)
    for step in progress:
        if step == untimed:
            if losses:
                losses[-1].item()  # Waits for the device.
            start = time.perf_counter()
        optimizer.zero_grad()
        for micro_batch in range(options.accumulate):
            windows = sample_windows(data, options.batch, generator).to(options.device)
            is_last = micro_batch == options.accumulate - 1
            with contextlib.nullcontext() if is_last else model.no_sync():
                loss = loss_of(model, windows)
                (loss / options.accumulate).backward()
            losses.append(loss.detach())
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if (step + 1) % max(options.steps // 10, 1) == 0 or step + 1 == options.steps:
            recent = mean_over_ranks(losses)
            losses.clear()
            if dist.get_rank() == 0:
                progress.write(f"step {step + 1:4}  loss {recent:.4f}")
    tokens_a_step: int = dist.get_world_size() * options.accumulate * options.batch * CONTEXT
    return float((options.steps - untimed) * tokens_a_step / (time.perf_counter() - start))


@torch.no_grad()
def held_out_loss(model: nn.Module, data: torch.Tensor, device: str) -> float:
    windows = sample_windows(data, 256, torch.Generator().manual_seed(dist.get_rank()))
    return mean_over_ranks([loss_of(model, windows.to(device))])


@torch.no_grad()
def generate(model: nn.Module, prompt: torch.Tensor, count: int, device: str) -> str:
    """The window keeps one size, so that one program serves every token."""
    generator = torch.Generator().manual_seed(0)
    tokens = prompt.long()
    for _ in range(count):
        logits = model(tokens[None, -CONTEXT:].to(device))[0, -1].cpu()
        chosen = torch.multinomial(F.softmax(logits / 0.6, 0), 1, generator=generator)
        tokens = torch.cat([tokens, chosen])
    text = bytes(tokens[len(prompt) :].tolist()).decode(errors="replace")
    return "".join(each if each.isprintable() or each == "\n" else " " for each in text)


def prose_from(data: torch.Tensor) -> torch.Tensor:
    """The window with the most lower-case letters, since a table would make a dull prompt."""
    windows = data.unfold(0, CONTEXT, CONTEXT)
    return windows[((windows >= ord("a")) & (windows <= ord("z"))).sum(1).argmax()]


def report_on_xla() -> None:
    from torch_pjrt import metrics

    print(f"programs: {metrics.metrics()['CompileTime'].samples}")
    print(f"bytes donated: {metrics.counters().get('DonatedBytes', 0):,}")


def main() -> None:
    options = parse_arguments()
    training_data, held_out_data = split_text(options.text, options.encoding)
    backend = "xla" if options.device == "xla" else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    torch.manual_seed(options.seed)
    model = Decoder().to(options.device)
    speed = train(DistributedDataParallel(model), training_data, options)
    loss = held_out_loss(model, held_out_data, options.device)
    if dist.get_rank() == 0:
        print(f"held-out loss: {loss:.4f} nats a byte")
        text = generate(model, prose_from(held_out_data), 300, options.device)
        printable = text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding)
        print(f"generated text:\n\n{printable}\n")
        print(f"tokens a second: {speed:,.0f} on {dist.get_world_size()} x {options.device}")
        if options.device == "xla":
            report_on_xla()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
