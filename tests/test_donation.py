"""A buffer that nothing else refers to is reused in place; one that something refers to is not."""

import pytest
import torch
from support import address, counter, same, settle
from torch import nn

import torch_pjrt
import torch_xla.debug.metrics as met
from torch_pjrt import metrics


def uploaded(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape).to("xla")


def test_an_update_in_place_reuses_the_buffer():
    x = uploaded(1000)
    before = address(x)
    x.mul_(2).add_(1)
    assert address(x) == before
    same(x, torch.arange(1000.0) * 2 + 1)
    assert (counter("DonatedInputs"), counter("DonatedBytes")) == (1, 4000)


def test_updates_through_views_reuse_the_buffer():
    x = uploaded(10, 100)
    before = address(x)
    for view in (x[2], x[:, 3], x.view(-1), x.t()):
        view.add_(1)
        assert address(x) == before


def test_each_storage_keeps_its_own_buffer():
    tensors = [uploaded(50) for _ in range(4)]
    before = [address(tensor) for tensor in tensors]
    for tensor in reversed(tensors):
        tensor.add_(tensors[0])
    assert [address(tensor) for tensor in tensors] == before


def test_a_buffer_that_a_clone_shares_is_not_donated():
    x = uploaded(100)
    snapshot = x.clone()
    assert address(snapshot) == address(x)
    x.mul_(2)
    assert address(snapshot) != address(x)
    same(snapshot, torch.arange(100.0))
    assert counter("DonatedInputs") == 0


def test_a_buffer_that_autograd_saved_is_not_donated():
    x = uploaded(100).requires_grad_()
    loss = (x * x.detach().clone()).sum()
    torch_pjrt.sync()
    loss.backward()
    same(x.grad, torch.arange(100.0))


def test_a_dropped_input_serves_an_output_of_its_shape():
    x = uploaded(100)
    before = address(x)
    x = x * 2
    assert address(x) == before


def test_a_buffer_overwritten_unread_is_donated_and_counted_apart():
    x, y = uploaded(100), uploaded(100)
    before = address(x)
    x.copy_(y * 2)
    assert address(x) == before
    assert (counter("DonatedInputs"), counter("DonatedUnreadInputs")) == (0, 1)


def test_cuts_in_flight_do_not_prevent_donation():
    x = uploaded(300, 300)
    settle()
    for _ in range(20):
        x.add_((x @ x).tanh())
        torch_pjrt.sync()
    assert counter("DonatedInputs") == 20


def test_a_weight_changed_in_place_is_not_stale_in_a_product():
    weight, x = torch.ones(64, 64).to("xla"), torch.ones(64, 64).to("xla")
    for step in range(1, 5):
        assert (x @ weight)[0, 0].item() == 64 * step
        weight.add_(1)


def test_accumulated_gradients_and_norm_statistics_stay_in_place(executor):
    rows = {"compile": 5, "interpret": 6}[executor]  # The programs must be new to each.
    model = nn.Sequential(nn.Linear(7, 9), nn.BatchNorm1d(9), nn.Linear(9, 2)).to("xla")
    places = set()
    for _ in range(4):
        model(torch.randn(rows, 7).to("xla")).square().mean().backward()
        state = [*(p.grad for p in model.parameters()), *model.buffers()]
        places.add(tuple(address(tensor) for tensor in state))
    assert len(places) == 1
    assert [value for _, value in met.metric_data("InputOutputAliasCount")[2]] == [3, len(state)]


@pytest.mark.compiled_only
def test_a_large_weight_is_not_copied_before_its_update():
    width = 1024 if torch_pjrt._C.is_cpu() else 8192  # cuBLAS takes 32 MiB to work in.
    layer = torch.nn.Linear(width, width).to("xla")
    optimizer = torch.optim.AdamW(layer.parameters())
    x = torch.randn(8, width).to("xla").requires_grad_()
    for _ in range(2):
        settle()
        x.grad = None
        optimizer.zero_grad()
        layer(x).square().sum().backward()
        optimizer.step()
    torch_pjrt.sync(wait=True)
    assert 0 < metrics.metrics()["ScratchBytes"].total < layer.weight.nbytes / 4
