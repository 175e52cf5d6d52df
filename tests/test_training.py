"""Whole training steps: the CPU's results, in one program, with no fallback."""

import copy
import resource
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import compilations, executions, fallbacks, same, settle
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_pjrt

OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.1),
    "nesterov": lambda p: torch.optim.SGD(p, 0.1, 0.9, weight_decay=0.01, nesterov=True),
    "sgd_loop": lambda p: torch.optim.SGD(p, 0.1, 0.9, dampening=0.1, foreach=False),
    "adam": lambda p: torch.optim.Adam(p, 0.01, weight_decay=0.01, amsgrad=True, maximize=True),
    "adamw": lambda p: torch.optim.AdamW(p, 0.01),
    "adamw_loop": lambda p: torch.optim.AdamW(p, 0.01, foreach=False),
}


def train(model, make_optimizer, inputs, targets, device, steps=8):
    model = copy.deepcopy(model).to(device)
    optimizer = make_optimizer(model.parameters())
    # It passes through a learning rate of exactly zero.
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: abs(step - 5) / 5)
    losses = []
    for step in range(steps):
        if step == 3:
            settle()
        optimizer.zero_grad()
        loss = F.cross_entropy(
            model(inputs.to(device)).flatten(0, -2), targets.to(device).flatten()
        )
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        nn.utils.clip_grad_value_(model.parameters(), 0.1)
        optimizer.step()
        schedule.step()
        torch_pjrt.sync()
        losses.append(loss.detach())
    return losses, model.state_dict()


def check_training(model, make_optimizer, inputs, targets):
    expected = train(model, make_optimizer, inputs, targets, "cpu")
    same(train(model, make_optimizer, inputs, targets, "xla"), expected, rtol=1e-4, atol=1e-5)
    assert (compilations(), executions(), fallbacks()) == (0, 5, [])


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizers(optimizer):
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
    check_training(model, OPTIMIZERS[optimizer], torch.randn(10, 6), torch.randint(3, (10,)))


def test_convolutional_network():
    model = nn.Sequential(
        *(
            nn.Conv2d(2, 4, 3, bias=False),
            nn.BatchNorm2d(4),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
        ),
        *(nn.Conv2d(4, 4, 1, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)),
    )
    check_training(model, OPTIMIZERS["nesterov"], torch.randn(6, 2, 10, 10), torch.randint(3, (6,)))


def test_transformer_with_tied_weights():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu", batch_first=True)
    model = nn.Sequential(nn.Embedding(11, 8), layer, nn.Linear(8, 11))
    model[2].weight = model[0].weight
    check_training(model, OPTIMIZERS["sgd"], torch.randint(11, (3, 5)), torch.randint(11, (3, 5)))


def test_module_to_keeps_its_parameters():
    model = nn.Linear(2, 2)
    weight = model.weight
    assert model.to("xla").weight is weight
    assert weight.is_xla
    assert model.cpu().weight is weight


def test_checkpointing_replays_dropout():
    gradients = []
    for run in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=False)):
        torch.manual_seed(3)
        x = torch.ones(100, device="xla", requires_grad=True)
        run(lambda x: F.dropout(x).square(), x).sum().backward()
        gradients.append(x.grad)
    same(*gradients)


def test_resident_memory_is_flat_over_a_thousand_steps():
    model = nn.Sequential(nn.Linear(200, 200), nn.Dropout(), nn.Linear(200, 4)).to("xla")
    optimizer = torch.optim.AdamW(model.parameters())
    resident = []
    for _ in range(2):
        for _ in range(1100):  # The metrics keep their latest 1,024 samples.
            optimizer.zero_grad()
            model(torch.randn(16, 200).to("xla")).square().mean().backward()
            optimizer.step()
        torch_pjrt.wait()
        resident.append(
            int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
        )
    assert resident[1] - resident[0] < 3 * 2**20


@pytest.mark.parametrize("saved_from", ["cpu", "xla"])
@pytest.mark.parametrize("location", ["cpu", "xla"])
def test_checkpoints_load_onto_either_device(tmp_path, saved_from, location):
    state = nn.BatchNorm1d(3).state_dict() | {"view": torch.arange(6.0).view(2, 3).t()}
    torch.save({name: value.to(saved_from) for name, value in state.items()}, tmp_path / "state.pt")
    loaded = torch.load(tmp_path / "state.pt", map_location=location)
    assert {value.device.type for value in loaded.values()} == {location}
    same(loaded, dict(state))
