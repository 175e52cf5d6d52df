"""Mistakes raise at the call, with PyTorch's own words. Bad data raises at the next read."""

import pytest
import torch
import torch.nn.functional as F
from support import executions, same

MISTAKES = {
    "broadcast": lambda x: x + x[:, :2],
    "matmul_shapes": lambda x: x @ x,
    "matmul_dtypes": lambda x: x @ x.t().double(),
    "result_dtype": lambda x: x.long().add_(x),
    "integer_softmax": lambda x: x.long().softmax(0),
    "dimension": lambda x: x.sum(5),
    "cat": lambda x: torch.cat([x, x.t()]),
    "convolution": lambda x: F.conv2d(x[None, None], x[None, None].expand(1, 2, 2, 3)),
    "float_labels": lambda x: F.nll_loss(x, x[:, 0]),
    "copy": lambda x: x.copy_(x.t().clone()),
    "copy_from_host": lambda x: x.copy_(torch.ones(7)),
    "expanded_write": lambda x: x[0].expand(2, 3).add_(1),
    "overlap": lambda x: x.view(-1)[1:].add_(x.view(-1)[:-1]),
    "view": lambda x: x.t().view(-1),
    "overflow": lambda x: [x.byte().fill_(value) for value in (3, 300)],
    "large_shapes": lambda x: x[:1, :1].expand(9000, 9000) @ x,
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_raises_the_cpus_error_at_the_call(name):
    errors = []
    for device in ("cpu", "xla", "xla"):
        with pytest.raises((RuntimeError, IndexError)) as caught:
            MISTAKES[name](torch.ones(2, 3, device=device))
        errors.append((caught.type, str(caught.value)))
    assert errors[1:] == errors[:1] * 2
    assert executions() == 0


def test_devices_cannot_be_mixed():
    with pytest.raises(RuntimeError, match=r"same device.*'other' of aten::add"):
        torch.ones(2, device="xla") + torch.ones(2)
    with pytest.raises(RuntimeError, match="same device"):
        torch.tensor(1.0).add_(torch.ones((), device="xla"))
    absent = f"xla:{torch.xla.device_count()}"
    with pytest.raises(RuntimeError, match=f"this process has .*xla:0.*, but got {absent}"):
        torch.ones(2, device=absent)


def test_an_unsupported_dtype_is_named():
    with pytest.raises(TypeError, match="Bits16"):
        torch.empty(2, dtype=torch.bits16, device="xla")


@pytest.mark.parametrize(
    ("op", "use"),
    [
        ("embedding", lambda x, i: F.embedding(i, x)),
        ("nll_loss", lambda x, i: F.cross_entropy(x, i)),
        ("index", lambda x, i: x[i]),
    ],
)
def test_an_index_out_of_range_raises_once_and_other_state_survives(op, use):
    state = torch.ones(2, 3).to("xla")
    state.mul_(2)
    result = use(state, torch.tensor([0, 3]).to("xla"))
    with pytest.raises(IndexError, match=f"aten::{op}.*out of range"):
        result.cpu()
    same(state, torch.full((2, 3), 2.0))


def test_integer_division_by_zero_raises():
    x = torch.tensor([1, 0]).to("xla")
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        (x // x).cpu()


def test_a_storage_made_from_an_address_is_refused():
    part = torch.ones(8, device="xla").untyped_storage()[4:12]
    with pytest.raises(RuntimeError, match="slice a tensor instead"):
        part.cpu()
