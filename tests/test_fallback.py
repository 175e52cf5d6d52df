"""An op without a lowering runs on the CPU, is counted, and warns once."""

import warnings

import pytest
import torch
from support import counter, same
from support.fresh import in_fresh_process

pytestmark = pytest.mark.filterwarnings("ignore:.*has no xla lowering")


@in_fresh_process()  # Any earlier test may have had the one warning.
def test_a_fallback_is_counted_and_warns_once_at_the_users_line():
    x = torch.rand(4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            same(torch.special.airy_ai(x.to("xla") + 1), torch.special.airy_ai(x + 1))
    assert counter("aten::special_airy_ai") == 3
    assert [(w.filename, "special_airy_ai" in str(w.message)) for w in caught] == [(__file__, True)]


def test_a_fallback_writes_through_views_and_resizes_outputs():
    def program(device):
        x = torch.arange(1.0, 13).view(3, 4).to(device)
        x[:, 1].igamma_(x[:, 2])
        out = torch.empty(0, device=device)
        return x, torch.special.airy_ai(x.t(), out=out), out, x.unique(dim=0)

    same(program("xla"), program("cpu"))


def test_a_fallback_keeps_running_statistics():
    def program(device):
        mean, variance = torch.zeros(2, device=device), torch.ones(2, device=device)
        torch.batch_norm_update_stats(torch.arange(8.0).view(4, 2).to(device), mean, variance, 0.5)
        return mean, variance

    same(program("xla"), program("cpu"))


def test_a_fallback_checks_devices_and_overlap():
    x = torch.ones(4, device="xla")
    with pytest.raises(RuntimeError, match="same device"):
        torch.igamma(x, torch.ones(4))
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].igamma_(x[:-1])
