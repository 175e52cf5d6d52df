"""Trains an image classifier in PyTorch/XLA's style, with gradient accumulation.

    python examples/train_mnist.py --data /usr/share/datasets/fashion-mnist --accumulate 4

DIR holds the four IDX files of MNIST or Fashion-MNIST, gzipped or not. Debian's package
dataset-fashion-mnist has the latter. CPU_NUM_DEVICES is the number of ranks, by default two.
"""

import argparse
import gzip
import math
import os
import struct
import zlib
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla.distributed.parallel_loader import MpDeviceLoader

Split = tuple[torch.Tensor, torch.Tensor]

CLASSES = 10
UNSIGNED_BYTES = 0x08


def read_idx(folder: Path, split: str, kind: str, rank: int) -> torch.Tensor:
    """Downloads differ in their separators, subfolders and compression, so any is accepted."""
    pattern = f"{split}?{kind}?idx{rank}?ubyte*"
    path = min((found for found in folder.rglob(pattern) if found.is_file()), default=None)
    if path is None:
        raise SystemExit(f"{folder} has no file named like {split}-{kind}-idx{rank}-ubyte[.gz]")
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise SystemExit(f"cannot read {path}: {error}") from error
    start = 4 + 4 * rank
    if len(data) <= start or data[:4] != bytes([0, 0, UNSIGNED_BYTES, rank]):
        raise SystemExit(f"{path} is not an IDX file of bytes in {rank} dimensions")
    shape = struct.unpack(f">{rank}I", data[4:start])
    if len(data) - start != math.prod(shape):
        raise SystemExit(
            f"{path} should hold {math.prod(shape)} bytes, but has {len(data) - start}"
        )
    return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=start).view(shape)


def read_split(folder: Path, split: str) -> Split:
    images, labels = read_idx(folder, split, "images", 3), read_idx(folder, split, "labels", 1)
    if images.shape != (len(labels), 28, 28) or labels.max() >= CLASSES:
        raise SystemExit(
            f"{folder}: expected a 28x28 {split} image for each label, and labels below {CLASSES}; "
            f"got images of {tuple(images.shape)} and {len(labels)} labels up to {labels.max()}"
        )
    return images.unsqueeze(1), labels.long()


def build_model() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5), nn.MaxPool2d(2), nn.ReLU(), nn.BatchNorm2d(16)),
        *(nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.ReLU(), nn.BatchNorm2d(32)),
        *(nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, CLASSES)),
    )


def batches(split: Split, order: torch.Tensor, size: int) -> MpDeviceLoader:
    images, labels = split
    loader = ((images[chosen] / 255, labels[chosen]) for chosen in order.split(size))
    return MpDeviceLoader(loader, torch_xla.device())


def gradient_addresses(model: nn.Module) -> list[int]:
    gradients = (p.grad for p in model.parameters() if p.grad is not None)
    return [torch_xla._XLAC._unsafe_buffer_pointer(gradient) for gradient in gradients]


def train_epoch(
    model: nn.Module, optimizer: torch.optim.Optimizer, loader: MpDeviceLoader, accumulate: int
) -> list[list[int]]:
    """Returns where the gradients lay between the micro-batches of the first step."""
    model.train()
    addresses = []
    for index, (images, labels) in enumerate(loader):
        if 0 < index < accumulate:
            addresses.append(gradient_addresses(model))
        loss = F.cross_entropy(model(images), labels)
        (loss / accumulate).backward()
        if (index + 1) % accumulate == 0:
            xm.optimizer_step(optimizer)
            optimizer.zero_grad()
        if index % 200 == 0:
            xm.add_step_closure(report_loss, (index, loss))
    return addresses


def report_loss(index: int, loss: torch.Tensor) -> None:
    xm.master_print(f"  batch {index:4}  loss {loss.item():.4f}", flush=True)


@torch.no_grad()
def accuracy(model: nn.Module, split: Split) -> float:
    model.eval()
    count = len(split[1])
    correct = torch.zeros((), device=torch_xla.device())
    share = torch.arange(count).tensor_split(xr.world_size())[xr.global_ordinal()]
    for images, labels in batches(split, share, 500):
        correct += (model(images).argmax(1) == labels).sum()
    return float(xm.all_reduce(xm.REDUCE_SUM, correct)) / count


def run_rank(_index: int, options: argparse.Namespace, training: Split, test: Split) -> None:
    torch.manual_seed(0)  # Every rank starts from the same weights, and shuffles alike.
    model = build_model().to(torch_xla.device())
    optimizer = torch.optim.SGD(model.parameters(), options.learning_rate, momentum=0.9)
    images_a_step = xr.world_size() * options.accumulate * options.batch
    used = len(training[1]) // images_a_step * images_a_step
    if used == 0:
        raise ValueError(f"one step takes {images_a_step} images, but there are {len(training[1])}")
    for epoch in range(1, options.epochs + 1):
        order = torch.randperm(len(training[1]))[xr.global_ordinal() : used : xr.world_size()]
        loader = batches(training, order, options.batch)
        addresses = train_epoch(model, optimizer, loader, options.accumulate)
        xm.master_print(f"epoch {epoch}: test accuracy {accuracy(model, test):.2%}", flush=True)
    if len(addresses) > 1:
        kept = sum(len(set(places)) == 1 for places in zip(*addresses, strict=True))
        xm.master_print(f"gradients donated while accumulating: {kept} of {len(addresses[0])}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Trains an image classifier on the xla device.",
        epilog="Get the data with `apt install dataset-fashion-mnist`, or from "
        "https://github.com/zalandoresearch/fashion-mnist.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add, debian = parser.add_argument, "/usr/share/datasets/fashion-mnist"
    add("--data", type=Path, metavar="DIR", default=debian, help="holds the four IDX files")
    add("--epochs", type=int, default=2, help="passes over the training images")
    add("--batch", type=int, default=32, help="images in a micro-batch")
    add("--accumulate", type=int, default=4, help="micro-batches in a step")
    add("--learning-rate", type=float, default=0.05, help="SGD's")
    options = parser.parse_args()
    if min(options.epochs, options.batch, options.accumulate) < 1:
        parser.error("--epochs, --batch and --accumulate must be at least 1")
    os.environ.setdefault("CPU_NUM_DEVICES", "2")
    splits = [read_split(options.data, split) for split in ("train", "t10k")]
    torch_xla.launch(run_rank, args=(options, *splits))


if __name__ == "__main__":
    main()
