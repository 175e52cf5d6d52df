"""The names of PyTorch/XLA, in one process."""

import collections
import dataclasses
import re
import threading

import pytest
import torch
from support import executions, same

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.runtime as xr
from torch_xla.distributed.parallel_loader import MpDeviceLoader


def test_a_lone_process_is_rank_zero_of_one():
    assert torch_xla.device() == xm.xla_device() == torch.ones(1, device="xla").device
    assert (xr.world_size(), xr.global_ordinal(), xr.local_ordinal(), xr.device_type()) == (
        1,
        0,
        0,
        "CPU",
    )
    assert xm.is_master_ordinal()
    with pytest.raises(ValueError, match="one xla device"):
        torch_xla.device(1)


def test_mark_step_launches_and_wait_device_ops_does_not():
    x = torch.ones(2, device="xla")
    xm.wait_device_ops()
    assert executions() == 0
    xm.mark_step()
    assert (executions(), met.counter_value("MarkStep")) == (1, 1)
    same(x, torch.ones(2))


def test_step_closures_run_once_in_order_after_the_sync():
    seen, finished = [], threading.Event()
    x = torch.ones((), device="xla")
    xm.add_step_closure(lambda t: seen.append((executions(), t.item())), (x,))
    xm.add_step_closure(lambda: xm.add_step_closure(seen.append, ("next step",)))
    xm.add_step_closure(finished.set, run_async=True)
    assert seen == []
    torch_xla.sync()
    assert seen == [(1, 1.0)]
    assert finished.wait(30)
    torch_xla.sync()
    torch_xla.sync()
    assert seen == [(1, 1.0), "next step"]


def test_the_loader_moves_nested_batches_and_syncs_between_them():
    Pair = collections.namedtuple("Pair", "x y")
    Record = dataclasses.make_dataclass("Record", ["pair"], frozen=True)
    batches = [
        {"a": Record(Pair(torch.ones(2) * i, [torch.ones(1)])), "b": "text"} for i in range(4)
    ]
    loader = MpDeviceLoader(batches, torch_xla.device(), batches_per_execution=2)
    total = torch.zeros(2).to("xla")
    for _ in range(2):
        for batch in loader:
            assert batch["a"].pair.y[0].is_xla
            assert batch["b"] == "text"
            total += batch["a"].pair.x
    assert (len(loader), executions()) == (4, 4)
    assert batches[0]["a"].pair.x.is_cpu
    same(total, torch.full((2,), 12.0))


def test_all_reduce_on_one_rank_scales_and_keeps_requires_grad():
    x = torch.ones(2, device="xla", requires_grad=True)
    result = xm.all_reduce(xm.REDUCE_SUM, x, scale=0.5)
    assert result.requires_grad
    same((result, x), (torch.full((2,), 0.5), torch.ones(2)))


def test_optimizer_step_returns_the_loss_and_syncs_on_request():
    weight = torch.nn.Parameter(torch.ones(2).to("xla"))
    weight.sum().backward()
    optimizer = torch.optim.SGD([weight], lr=0.5)
    assert xm.optimizer_step(optimizer, barrier=True, optimizer_args={"closure": lambda: 7}) == 7
    assert executions() == 1
    same(weight, torch.full((2,), 0.5))


def test_metrics_and_their_report():
    assert (met.metric_data("ExecuteTime"), met.counter_value("xla::add")) == (None, None)
    (torch.ones(1024).to("xla") + 1).cpu()
    count, total, samples = met.metric_data("ExecuteTime")
    assert (count, total, met.counter_value("xla::add")) == (1, samples[0][1], 1)
    report = met.metrics_report()
    assert "Metric: OutboundData\n  TotalSamples: 1\n  Accumulator: 4.00KB\n" in report
    assert re.search(r"Metric: ExecuteTime\n.*\n  Accumulator: (\d+ms)?\d{3}\.\d{3}us\n", report)
    assert "Counter: xla::add\n  Value: 1\n" in report
    assert "xla::add" not in met.short_metrics_report()
    assert met.executed_fallback_ops() == []
    met.clear_all()
    assert met.counter_names() == met.metric_names() == []
