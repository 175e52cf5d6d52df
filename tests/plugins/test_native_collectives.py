"""The tests of collectives again, with ranks as threads, and so as the plugin's own collectives."""

import time
from datetime import timedelta

import pytest
import test_collectives
import test_ddp
import test_faults
import test_random_sequences
import test_xm
import torch
import torch.distributed as dist
from support import FULL, counter, ranks, same
from support.ranks import on_ranks
from support.values import blank, everyone, mine

import torch_pjrt
import torch_xla.core.xla_model as xm

_AGAIN = {
    test_collectives: "",
    test_ddp: "",
    test_random_sequences: "",
    test_xm: ("test_collectives", "test_host", "test_channels", "test_gradients"),
    test_faults: ("test_a_stalled", "test_a_message", "test_ranks_that_disagree"),
}
for _module, _prefixes in _AGAIN.items():
    globals().update(
        (name, test)
        for name, test in vars(_module).items()
        if name.startswith(_prefixes or "test_")
    )

# Without TORCH_PJRT_TEST_FULL, these parameters run only with their first value.
_FIRST_VALUES = {"mode": "lazy", "device": "xla", "feature": "plain", "seed": 0, "what": "op"}


@pytest.fixture(autouse=True)
def _ranks_are_threads(monkeypatch, request):
    given = getattr(getattr(request.node, "callspec", None), "params", {})
    if not FULL and any(given.get(name, first) != first for name, first in _FIRST_VALUES.items()):
        pytest.skip("it runs with TORCH_PJRT_TEST_FULL=1")
    monkeypatch.setattr(ranks, "as_threads", True)


@on_ranks(2)
def test_each_collective_is_a_program_of_the_plugin_that_is_compiled_once():
    for _ in range(3):
        x, joined = mine(), blank(12)
        dist.all_reduce(x)
        dist.all_gather_into_tensor(joined, x)
        text = xm.get_stablehlo([joined])
        same(joined, everyone().sum(0).repeat(2))
    assert ("stablehlo.all_reduce" in text, "stablehlo.all_gather" in text) == (True, True)
    assert "custom_call" not in text
    dist.barrier()
    names = ("NativeCollectives", "CollectivesCompiled", "TransfersThroughHost")
    assert [counter(name) for name in names] == [2 * 2 * 3, 2, 0]


@on_ranks(2)
def test_a_rank_may_be_late_and_run_other_programs():
    group, x = dist.new_group(timeout=timedelta(seconds=30)), mine()
    if dist.get_rank() == 1:
        same(x.exp().log(), x)
        time.sleep(1.5)
    dist.all_reduce(x, group=group)
    torch_pjrt.sync()
    same(x, everyone().sum(0))
    assert x.device == torch.device("xla", dist.get_rank())
