"""Every optimizer of torch.optim, in each of its forms, and the gradient scaler."""

import inspect

import pytest
import torch
from support import compilations, counter, executions, fallbacks, same, settle

OPTIONS = {
    "Adam": {"weight_decay": 0.1, "amsgrad": True},
    "AdamW": {"maximize": True},
    "Adagrad": {"lr_decay": 0.1, "weight_decay": 0.1},
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "LBFGS": {"max_iter": 2},
}
# SparseAdam needs sparse gradients.
NAMES = [n for n in torch.optim.__all__ if n[0].isupper() and n not in ("Optimizer", "SparseAdam")]
FORMS = [
    pytest.param(name, form, id=f"{name}-{'-'.join(f'{k}={v}' for k, v in form.items())}")
    for name in NAMES
    for form in ({}, {"foreach": False}, {"fused": True}, {"capturable": True})
    if form.keys() <= inspect.signature(getattr(torch.optim, name)).parameters.keys()
]


def problem(device):
    torch.manual_seed(0)
    weights = [torch.nn.Parameter(torch.randn(shape).to(device)) for shape in ((4, 3), (3, 2))]
    x = torch.randn(5, 4).to(device)
    return weights, lambda: ((x @ weights[0]).tanh() @ weights[1] - 1).square().mean()


def train(device, name, form, steps=5):
    weights, loss_of = problem(device)
    optimizer = getattr(torch.optim, name)(weights, lr=0.05, **OPTIONS.get(name, {}), **form)

    def closure():
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return weights


@pytest.mark.parametrize(("name", "form"), FORMS)
def test_optimizers_follow_the_cpu(name, form):
    tolerance = 2e-2 if name == "Muon" else 1e-5  # It iterates in bfloat16.
    same(
        train("xla", name, form),
        train("cpu", name, {} if "capturable" in form else form),
        rtol=tolerance,
        atol=tolerance,
    )
    assert fallbacks() == []


@pytest.mark.parametrize("form", [{}, {"fused": True}])
def test_adam_is_one_node_for_each_parameter_and_follows_a_schedule(form):
    weights, loss_of = problem("xla")
    optimizer = torch.optim.AdamW(weights, **form)
    for step in range(8):
        if step == 4:
            settle()
        optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
        optimizer.zero_grad()
        loss_of().backward()
        optimizer.step()
        torch.xla.synchronize()
    assert (counter("xla::_fused_adamw_"), executions(), compilations()) == (8, 4, 0)


@pytest.mark.parametrize("form", [{}, {"fused": True}])
def test_the_gradient_scaler_skips_an_overflow_and_grows_again(form):
    def scaled(device):
        weights, loss_of = problem(device)
        optimizer = torch.optim.Adam(weights, lr=0.05, **form)
        scaler, scales = torch.amp.GradScaler(device, growth_interval=2), []
        for factor in (1.0, float("inf"), 1.0, 1.0, 1.0):
            optimizer.zero_grad()
            scaler.scale(loss_of() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return weights, scales

    same(scaled("xla"), scaled("cpu"))
    assert fallbacks() == []
