"""Mixed precision, against PyTorch's own on the CPU."""

import copy

import pytest
import torch
from support import executions, same, samples, settle

import torch_xla
from torch_xla import amp
from torch_xla.amp import syncfree

OPTIMIZERS = [
    (syncfree.SGD, torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
    (syncfree.SGD, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
    (syncfree.Adam, torch.optim.Adam, {"amsgrad": True, "weight_decay": 0.1}),
    (syncfree.AdamW, torch.optim.AdamW, {}),
]


def weight_on(device):
    return torch.nn.Parameter(torch.linspace(-1, 1, 6).to(device))


def test_autocast_takes_a_device():
    x = torch.randn(4, 4)
    with torch.autocast("cpu"):
        expected = x @ x
    with amp.autocast(torch_xla.device()):
        same(x.to("xla") @ x.to("xla"), expected)
        with amp.autocast(torch_xla.device(), enabled=False):
            same(x.to("xla") @ x.to("xla"), x @ x)


@pytest.mark.parametrize(("ours", "stock", "options"), OPTIMIZERS)
def test_found_inf_skips_a_step_without_a_read(ours, stock, options):
    weight, expected = weight_on("xla"), weight_on("cpu")
    optimizer, reference = ours([weight], 0.1, **options), stock([expected], 0.1, **options)
    assert isinstance(optimizer, stock)
    for index, found in enumerate([1.0, 0.0, 3.0, 0.0, None]):
        gradient = torch.full((6,), torch.inf) if found else torch.randn(6)
        weight.grad, expected.grad = gradient.to("xla"), gradient
        flag = None if found is None else torch.tensor(found).to("xla")
        assert optimizer.step(lambda: "loss", found_inf=flag) == "loss"
        if not found:
            reference.step()
        if index == 1 and "dampening" in options:  # Its first step has to be known on the host.
            settle()
    assert samples("InboundData") == 0
    same(weight, expected)


def test_a_syncfree_optimizer_resumes_from_a_stock_one_and_runs_hooks_once():
    weight, expected, calls = weight_on("xla"), weight_on("cpu"), []
    optimizer, reference = syncfree.AdamW([weight], lr=0.1), torch.optim.AdamW([expected], lr=0.1)
    expected.grad = torch.randn(6)
    reference.step()
    optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
    weight.data, weight.grad = expected.detach().to("xla"), expected.grad.to("xla")
    optimizer.step(found_inf=torch.zeros(1).to("xla"))
    reference.step()
    same(weight, expected)
    assert calls == ["hook"]
    with pytest.raises(ValueError, match="scalar"):
        optimizer.step(found_inf=torch.zeros(2).to("xla"))


class TakesFoundInf(torch.optim.SGD):
    def step(self, found_inf):
        (weight,) = self.param_groups[0]["params"]
        weight.detach().sub_(torch.where(found_inf == 0, 0.1 * weight.grad, 0))


@pytest.mark.parametrize(
    ("kind", "use_zero_grad", "reads"),
    [
        (syncfree.SGD, False, 0),
        (TakesFoundInf, False, 0),
        (torch.optim.SGD, True, 0),
        (torch.optim.SGD, False, 5),
    ],
)
def test_the_scaler_follows_pytorchs(kind, use_zero_grad, reads):
    def train(device, optimizer_kind, scaler):
        weight = weight_on(device)
        optimizer = optimizer_kind([weight], lr=0.1)
        for factor in (1, torch.inf, 2, 1, 1):
            optimizer.zero_grad()
            scaler.scale((weight * weight * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return weight, scaler

    scaler = amp.GradScaler(growth_interval=2, use_zero_grad=use_zero_grad)
    weight, _ = train("xla", kind, scaler)
    assert samples("InboundData") == reads < executions()
    expected, stock = train("cpu", torch.optim.SGD, torch.amp.GradScaler("cpu", growth_interval=2))
    same(weight, expected)
    assert scaler.state_dict() == stock.state_dict()
