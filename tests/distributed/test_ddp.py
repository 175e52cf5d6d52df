"""DistributedDataParallel on the device follows the same program on the CPU with Gloo."""

import contextlib
import threading

import pytest
import torch
import torch.distributed as dist
from support import address, compilations, executions, same, settle
from support.ranks import on_ranks, run_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import torch_pjrt

# Ranks that are threads share the CPU's generator.
_SEEDING = threading.Lock()


class Model(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(6, width, bias=False),
            nn.BatchNorm1d(width),
            nn.Tanh(),
            nn.Linear(width, width),
            nn.Linear(width, 8),
        )
        self.heads = nn.ModuleList([nn.Linear(8, 2), nn.Linear(8, 2)])

    def forward(self, x, heads=(0, 1)):
        hidden = self.body(x)
        return sum(self.heads[head](hidden) for head in heads).square().mean()


OPTIONS = {
    "plain": {},
    "bucket_views": {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-4},
    "no_sync": {},
    "unused": {"find_unused_parameters": True},
    "static_graph": {"static_graph": True},
    "hook": {},
    "join": {},
    "compiled": {"bucket_cap_mb": 1},
}


def train(device, feature):
    rank = dist.get_rank()
    width = 520 if feature == "compiled" else 8  # Two buckets, so that Dynamo splits the graph.
    with _SEEDING:
        torch.manual_seed(rank)  # DDP must spread rank 0's weights.
        module, batches = Model(width), iter([torch.randn(5, 6) for _ in range(10)])
    model = DistributedDataParallel(module.to(device), **OPTIONS[feature])
    if feature == "hook":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    forward = (
        torch.compile(model, backend="openxla")
        if (feature, device) == ("compiled", "xla")
        else model
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=2 / width, momentum=0.9)
    with model.join() if feature == "join" else contextlib.nullcontext():
        for step in range(5 - 2 * rank * (feature == "join")):
            optimizer.zero_grad()
            if feature == "no_sync":
                with model.no_sync():
                    model(next(batches).to(device)).backward()
            heads = {"unused": [step * rank % 2], "static_graph": [0]}.get(feature, [0, 1])
            forward(next(batches).to(device), heads).backward()
            optimizer.step()
    return {name: value.cpu().numpy() for name, value in model.state_dict().items()}


@pytest.mark.parametrize("feature", OPTIONS)
def test_training_matches_gloo(feature):
    ours = run_ranks(2, train, device="xla", feature=feature)
    gloos = run_ranks(2, train, backend="gloo", device="cpu", feature=feature)
    same(ours, gloos, rtol=1e-4, atol=1e-5)


@on_ranks(2)
def test_a_step_is_one_program_and_keeps_its_buffers():
    model = DistributedDataParallel(Model().to("xla"), gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters())
    places = set()
    for step in range(8):
        optimizer.zero_grad(set_to_none=False)
        model(torch.randn(5, 6).to("xla")).backward()
        optimizer.step()
        torch_pjrt.sync()
        if step == 2:
            settle()
        if step >= 2:
            places.add(tuple(address(t) for p in model.parameters() for t in (p, p.grad)))
    assert (compilations(), executions(), len(places)) == (0, 5, 1)
