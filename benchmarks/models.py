"""The models that the benchmarks run. Each is limited by something else."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SGD = partial(torch.optim.SGD, lr=0.01, momentum=0.9)
ADAMW = partial(torch.optim.AdamW, lr=3e-4)


class Task(NamedTuple):
    model: nn.Module
    inputs: Tensor
    targets: Tensor
    optimizer: Callable[..., torch.optim.Optimizer] | None


def loss_of(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(model(inputs), targets)


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*layers), shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(self.branch(x), self.shortcut(x))


class CausalAttention(nn.Module):
    def __init__(self, heads: int) -> None:
        super().__init__()
        self.heads = heads

    def forward(self, packed: Tensor) -> Tensor:
        query, key, value = packed.unflatten(2, (3, self.heads, -1)).transpose(1, 3).unbind(2)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return attended.transpose(1, 2).flatten(2)


def _classifier(
    layers: list[nn.Module], shape: tuple[int, ...], optimizer: Callable[..., torch.optim.Optimizer]
) -> Task:
    return Task(nn.Sequential(*layers), torch.randn(shape), torch.randint(10, shape[:1]), optimizer)


def mlp() -> Task:
    hidden = [nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU()]
    return _classifier([*hidden, nn.Linear(1024, 10)], (128, 784), ADAMW)


def small_convnet() -> Task:
    layers: list[nn.Module] = []
    for before, after in ((1, 10), (10, 20)):
        layers += [nn.Conv2d(before, after, 5), nn.MaxPool2d(2), nn.ReLU(), nn.BatchNorm2d(after)]
    layers += [nn.Flatten(), nn.Linear(320, 50), nn.ReLU(), nn.Linear(50, 10)]
    return _classifier(layers, (128, 1, 28, 28), SGD)


def resnet18() -> Task:
    def normed(before: int, after: int, size: int, stride: int) -> nn.Module:
        convolution = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(after))

    layers, before = [normed(3, 64, 3, 1), nn.ReLU()], 64
    for after in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = after // before
        branch = normed(before, after, 3, stride), nn.ReLU(), normed(after, after, 3, 1)
        shortcut = normed(before, after, 1, stride) if stride > 1 else None
        layers += [Residual(*branch, shortcut=shortcut), nn.ReLU()]
        before = after
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)]
    return _classifier(layers, (16, 3, 32, 32), SGD)


def decoder(tokens: tuple[int, int], vocabulary: int, width: int, heads: int, depth: int) -> Task:
    layers: list[nn.Module] = [nn.Embedding(vocabulary, width)]
    for _ in range(depth):
        mixing = nn.Linear(width, 3 * width), CausalAttention(heads), nn.Linear(width, width)
        feeding = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        layers += [Residual(nn.LayerNorm(width), *part) for part in (mixing, feeding)]
    layers += [nn.LayerNorm(width), nn.Linear(width, vocabulary), nn.Flatten(0, 1)]
    inputs, targets = torch.randint(vocabulary, (2, *tokens))
    return Task(nn.Sequential(*layers), inputs.clone(), targets.flatten().clone(), ADAMW)


def deep_narrow_decoder(depth: int = 12) -> Task:
    return decoder((2, 16), vocabulary=64, width=32, heads=2, depth=depth)


class Logits(nn.Module):
    """A model from Hugging Face. It has no dropout, so that the modes' losses can be compared."""

    def __init__(self, kind: str, name: str) -> None:
        super().__init__()
        loader = getattr(importlib.import_module("transformers"), f"AutoModelFor{kind}")
        self.model = loader.from_pretrained(name)
        self.model.config.use_cache = False

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.flatten(self.model(inputs).logits, 0, -2)


def distilgpt2(trains: bool) -> Task:
    model = Logits("CausalLM", "distilbert/distilgpt2")
    tokens = torch.randint(model.model.config.vocab_size, (2, 129))
    optimizer = partial(ADAMW, lr=2e-5) if trains else None
    return Task(model, tokens[:, :-1].clone(), tokens[:, 1:].flatten(), optimizer)


def resnet50(trains: bool) -> Task:
    model = Logits("ImageClassification", "microsoft/resnet-50").train(trains)
    optimizer = partial(SGD, lr=1e-5) if trains else None
    return Task(model, torch.randn(4, 3, 224, 224), torch.randint(1000, (4,)), optimizer)


def minilm() -> Task:
    model = Logits("SequenceClassification", "sentence-transformers/all-MiniLM-L6-v2")
    return Task(model.eval(), torch.randint(1000, 30000, (8, 128)), torch.randint(2, (8,)), None)


TASKS: dict[str, Callable[[], Task]] = {
    "mlp": mlp,
    "small convnet": small_convnet,
    "resnet18": resnet18,
    "decoder": partial(decoder, (8, 128), vocabulary=2048, width=256, heads=4, depth=4),
    "deep narrow decoder": deep_narrow_decoder,
}
PRETRAINED: dict[str, Callable[[], Task]] = {
    f"{build.__name__} {use}": partial(build, trains=use == "fine-tuning")
    for build in (distilgpt2, resnet50)
    for use in ("fine-tuning", "inference")
}
