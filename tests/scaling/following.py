"""A small model, and the check that its training on the ranks follows one CPU process's."""

import contextlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import compilations, executions, fallbacks, same
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

STEPS, SETTLED = 7, 4
WORDS, WIDTH, BATCH = 11, 10, 8  # Few of the sizes divide evenly between the ranks.


class Block(nn.Module):
    def __init__(self, width=WIDTH, hidden=12):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.words = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.gain = nn.Parameter(torch.full((1,), 0.3))  # Most ranks get none of it.
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.words.weight

    def forward(self, tokens):
        logits = self.head(self.blocks(self.words(tokens)) * self.gain)
        return F.cross_entropy(logits.float().flatten(0, 1), (tokens % 3).flatten())


def batch(step):
    return torch.randint(WORDS, (BATCH, 4), generator=torch.Generator().manual_seed(step))


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.05)


def sgd(parameters):
    """Unlike Adam, it notices a gradient of the wrong scale."""
    return torch.optim.SGD(parameters, lr=0.2, momentum=0.9)


def sharded(model, mesh=None, **options):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def tensor_parallel(model, mesh):
    for block in model.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def train(model, optimizer, steps, device="xla", group=None, **options):
    """Yields each step's loss. On the device, the ranks of `group` divide the batch."""
    micro_batches, quiet = options.get("micro_batches", 1), options.get("quiet")
    for step in steps:
        tokens = batch(step)
        if device == "xla":
            tokens = tokens.chunk(dist.get_world_size(group))[dist.get_rank(group)]
        optimizer.zero_grad()
        losses = []
        for index, part in enumerate(tokens.chunk(micro_batches), 1):
            with quiet() if quiet and index < micro_batches else contextlib.nullcontext():
                loss = model(part.to(device)) / micro_batches
                loss.backward()
            losses.append(loss.detach())
        if clip := options.get("clip"):
            clip(model)
        total = sum(losses)
        if device == "xla":
            dist.all_reduce(total, dist.ReduceOp.AVG, group)
        optimizer.step()
        yield total


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.2)


def reference(make_optimizer=sgd, model=None, **options):
    model = model or Model()
    losses = list(train(model, make_optimizer(model.parameters()), range(STEPS), "cpu", **options))
    assert min(losses) < losses[0] - 0.1, "the check means little unless the model learns"
    return losses


def check_follows(model, optimizer, expected, tolerance=1e-4, **options):
    """Also that a step is one program, which has been compiled by the fourth."""
    losses = []
    for loss in train(model, optimizer, range(STEPS), **options):
        losses.append(loss)
        if len(losses) == SETTLED:
            before = compilations(), executions()
    assert (compilations(), executions()) == (before[0], before[1] + STEPS - SETTLED)
    assert fallbacks() == []
    same(losses, expected, rtol=tolerance, atol=tolerance)
