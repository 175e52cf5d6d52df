"""Other kinds of model than those of models.py, each for training and for inference."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from models import ADAMW, SGD, Residual, Task
from torch import Tensor, nn


class Apply(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def _images(layers: list[nn.Module], width: int, shape: tuple[int, ...]) -> Task:
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)
    return Task(
        nn.Sequential(*layers, *head), torch.randn(shape), torch.randint(10, shape[:1]), SGD
    )


def _tokens(layers: list[nn.Module], width: int, vocabulary: int, shape: tuple[int, int]) -> Task:
    head = nn.Linear(width, vocabulary), nn.Flatten(0, 1)
    model = nn.Sequential(nn.Embedding(vocabulary, width), *layers, *head)
    targets = torch.randint(vocabulary, shape).flatten()
    return Task(model, torch.randint(vocabulary, shape), targets, ADAMW)


def _feed_forward(width: int) -> list[nn.Module]:
    widen, narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
    return [nn.LayerNorm(width), widen, nn.GELU(), narrow]


class RotaryAttention(nn.Module):
    """Causal, and each head of the keys serves two of the queries."""

    def __init__(self, width: int, features: int = 64) -> None:
        super().__init__()
        self.features = features
        self.parts = nn.ModuleList(nn.Linear(width, width // n, bias=False) for n in (1, 2, 2))
        self.out = nn.Linear(width, width, bias=False)

    def rotate(self, x: Tensor) -> Tensor:
        rates = 1e-4 ** (torch.arange(0, self.features, 2, device=x.device) / self.features)
        angles = (torch.arange(x.shape[2], device=x.device)[:, None] * rates).repeat(1, 2)
        low, high = x.chunk(2, -1)
        return (x * angles.cos() + torch.cat([-high, low], -1) * angles.sin()).to(x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            part(x).unflatten(2, (-1, self.features)).transpose(1, 2) for part in self.parts
        )
        attended = F.scaled_dot_product_attention(
            self.rotate(query), self.rotate(key), value, is_causal=True, enable_gqa=True
        )
        out: Tensor = self.out(attended.transpose(1, 2).flatten(2))
        return out


class SwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down(F.silu(self.gate(x)) * self.up(x))
        return out


def llama(dtype: torch.dtype = torch.float32, width: int = 384) -> Task:
    layers: list[nn.Module] = []
    for _ in range(4):
        parts = RotaryAttention(width), SwiGLU(width, 1024)
        layers += [Residual(nn.RMSNorm(width), part) for part in parts]
    task = _tokens([*layers, nn.RMSNorm(width)], width, 2048, (4, 128))
    return task._replace(model=nn.Sequential(task.model.to(dtype), Apply(Tensor.float)))


def mobilenet() -> Task:
    def normed(before: int, after: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
        convolution = nn.Conv2d(before, after, size, stride, size // 2, groups=groups, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(after))

    layers, before = [normed(3, 16, 3, 2), nn.ReLU6()], 16
    for after, size in ((24, 3), (24, 3), (40, 5), (40, 5), (80, 3), (80, 3), (80, 5)):
        wide, stride = 6 * before, 1 if after == before else 2
        spread = normed(wide, wide, size, stride, wide)
        block = normed(before, wide, 1), nn.ReLU6(), spread, nn.ReLU6(), normed(wide, after, 1)
        layers.append(Residual(*block) if stride == 1 else nn.Sequential(*block))
        before = after
    return _images(layers, before, (16, 3, 96, 96))


def convnext() -> Task:
    layers: list[nn.Module] = []
    for before, width, stride in ((3, 64, 4), (64, 128, 2), (128, 256, 2)):
        layers.append(nn.Conv2d(before, width, stride, stride))
        for _ in range(2):
            spread = nn.Conv2d(width, width, 7, padding=3, groups=width)
            inward, outward = Apply(lambda x: x.movedim(1, 3)), Apply(lambda x: x.movedim(3, 1))
            layers.append(Residual(spread, inward, *_feed_forward(width), outward))
    return _images(layers, 256, (8, 3, 112, 112))


class WindowAttention(nn.Module):
    """On [batch, row, column, feature], written out as Swin's is."""

    def __init__(self, width: int, shift: int, window: int = 7) -> None:
        super().__init__()
        self.shift, self.window, self.heads = shift, window, width // 32
        self.packed, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.biases = nn.Parameter(0.02 * torch.randn((2 * window - 1) ** 2, self.heads))
        places = torch.cartesian_prod(torch.arange(window), torch.arange(window))
        rows, columns = (places[:, None] - places + window - 1).unbind(2)
        self.distances = nn.Buffer(rows * (2 * window - 1) + columns)

    def forward(self, x: Tensor) -> Tensor:
        size = self.window
        tiles = x.roll((-self.shift, -self.shift), (1, 2))
        tiles = tiles.unflatten(2, (-1, size)).unflatten(1, (-1, size)).transpose(2, 3)
        packed = self.packed(tiles.reshape(-1, size * size, x.shape[3]))
        query, key, value = packed.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = query * 32**-0.5 @ key.mT + self.biases[self.distances].movedim(2, 0)
        mixed: Tensor = self.out((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))
        whole = mixed.view(tiles.shape).transpose(2, 3).reshape(x.shape)
        return whole.roll((self.shift, self.shift), (1, 2))


def swin() -> Task:
    layers: list[nn.Module] = []
    for before, width, stride in ((3, 96, 4), (96, 192, 2)):
        layers += [nn.Conv2d(before, width, stride, stride), Apply(lambda x: x.movedim(1, 3))]
        for shift in (0, 3):
            attention = nn.LayerNorm(width), WindowAttention(width, shift)
            layers += [Residual(*attention), Residual(*_feed_forward(width))]
        layers.append(Apply(lambda x: x.movedim(3, 1)))
    return _images(layers, 192, (4, 3, 112, 112))


class Level(nn.Module):
    """One resolution of a U-Net, with the coarser ones inside it."""

    def __init__(self, width: int, levels: int) -> None:
        super().__init__()

        def block(before: int) -> nn.Module:
            convolution = nn.Conv2d(before, width, 3, padding=1)
            return nn.Sequential(convolution, nn.GroupNorm(8, width), nn.SiLU())

        self.enter, self.leave = block(width), block(2 * width)
        self.inner = block(width)
        if levels > 1:
            down, up = (
                nn.Conv2d(width, 2 * width, 3, 2, 1),
                nn.ConvTranspose2d(2 * width, width, 2, 2),
            )
            self.inner = nn.Sequential(down, Level(2 * width, levels - 1), up)

    def forward(self, x: Tensor) -> Tensor:
        x = self.enter(x)
        out: Tensor = self.leave(torch.cat([x, self.inner(x)], 1))
        return out


def unet() -> Task:
    model = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), Level(32, 3), nn.Conv2d(32, 10, 1))
    return Task(model, torch.randn(4, 3, 64, 64), torch.randint(10, (4, 64, 64)), ADAMW)


def recurrent(kind: type[nn.LSTM | nn.GRU]) -> Task:
    layers: list[nn.Module] = [
        kind(256, 256, num_layers=2, batch_first=True),
        Apply(lambda outputs: outputs[0]),
    ]
    return _tokens(layers, 256, 512, (32, 64))


class Recommender(nn.Module):
    """Large tables, of which a batch reads few rows."""

    def __init__(self, rows: int, width: int = 32) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for _ in range(3))
        self.history = nn.EmbeddingBag(rows, width)
        self.top = nn.Sequential(nn.Linear(4 * width, 256), nn.ReLU(), nn.Linear(256, 10))

    def forward(self, ids: Tensor) -> Tensor:
        parts = [table(ids[:, i]) for i, table in enumerate(self.tables)]
        out: Tensor = self.top(torch.cat([*parts, self.history(ids[:, 3:])], 1))
        return out


def embeddings(rows: int = 100_000) -> Task:
    return Task(
        Recommender(rows), torch.randint(rows, (2048, 23)), torch.randint(10, (2048,)), ADAMW
    )


class MessagePassing(nn.Module):
    def __init__(self, edges: Tensor, width: int) -> None:
        super().__init__()
        self.edges = nn.Buffer(edges)
        self.message, self.update = nn.Linear(width, width), nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        sources, targets = self.edges
        received = torch.zeros_like(x).index_add(0, targets, self.message(x)[sources])
        return F.relu(self.update(torch.cat([x, received / 10], 1)))


def graph(nodes: int = 10_000, width: int = 64) -> Task:
    edges = torch.randint(nodes, (2, 10 * nodes))
    model = nn.Sequential(*(MessagePassing(edges, width) for _ in range(3)), nn.Linear(width, 10))
    return Task(model, torch.randn(nodes, width), torch.randint(10, (nodes,)), ADAMW)


def inference(make_task: Callable[[], Task]) -> Task:
    task = make_task()
    return task._replace(model=task.model.eval(), optimizer=None)


TRAINING: dict[str, Callable[[], Task]] = {
    "llama": llama,
    "llama, bfloat16": partial(llama, torch.bfloat16),
    "mobilenet": mobilenet,
    "convnext": convnext,
    "swin": swin,
    "unet": unet,
    "lstm": partial(recurrent, nn.LSTM),
    "gru": partial(recurrent, nn.GRU),
    "embeddings": embeddings,
    "graph": graph,
}
INFERENCE: dict[str, Callable[[], Task]] = {
    name: partial(inference, make_task) for name, make_task in TRAINING.items()
}
