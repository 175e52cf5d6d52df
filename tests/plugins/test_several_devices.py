"""Several devices in one process, and ranks as threads on them."""

import copy
import threading

import pytest
import torch
import torch.distributed as dist
from support import counter, executions, same, settle
from support.fresh import in_fresh_process
from torch import nn

import torch_pjrt
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.parallel_loader as pl
import torch_xla.runtime as xr
from torch_pjrt import _C

on_two_devices = in_fresh_process(CPU_NUM_DEVICES="2")
SECOND = torch.device("xla:1")


@on_two_devices
def test_devices_are_counted_named_and_chosen():
    assert (torch.xla.device_count(), _C.is_running()) == (2, False)
    assert torch_xla.real_devices() == xm.xla_real_devices() == ["CPU:0", "CPU:1"]
    with torch.xla.device(1):
        assert torch.ones(1, device="xla").device == torch_xla.device() == SECOND
    xm.get_memory_info(SECOND)
    assert torch.ones(1).to("xla").device.index == 0
    with pytest.raises(RuntimeError, match="xla:0 to xla:1, but got xla:2"):
        torch.ones(1, device="xla:2")
    first, second = torch.ones(2, device="xla:0"), torch.ones(2, device=SECOND)
    for mix in (torch.add, lambda a, b: torch.cat([a, b]), torch.equal, torch.igamma):
        with pytest.raises(RuntimeError, match="two devices, xla:0 and xla:1"):
            mix(first, second)
    same((first + 1, second + 2), (torch.full((2,), 2.0), torch.full((2,), 3.0)))


@on_two_devices
def test_copies_keep_values_and_strides_and_avoid_the_host():
    table = torch.randn(4, 6)
    source = table.to("xla:0") * 2
    settle()
    views = [lambda x: x, lambda x: x.t(), lambda x: x[1:, ::2], lambda x: x[0].expand(2, 6)]
    moved = [view(source).to(SECOND) for view in views]
    into = torch.zeros(4, 12, dtype=torch.float64, device=SECOND)
    into[:, ::2].copy_(source)
    source.zero_()
    assert counter("DeviceToDeviceCopies") == 5
    assert "InboundData" not in torch_pjrt.metrics.metrics()
    assert {x.device for x in moved} == {SECOND}
    assert moved[1].stride() == (1, 6)
    same([*moved, into[:, ::2].float()], [*(view(table * 2) for view in views), table * 2])
    assert source[:0].to(SECOND).shape == (0, 6)


@on_two_devices
def test_every_kind_of_op_stays_on_its_device():
    values = torch.tensor([3.0, 0.0, 1.0, 3.0])
    calls = [
        lambda x: x.nonzero(),
        lambda x: x.unique(),
        lambda x: x[torch.tensor([2, 0])] * torch.tensor(2.0),
        lambda x: torch.arange(4, device=x.device) + x.new_ones(4),
        lambda x: x.new_empty(0).resize_(4).copy_(x),
        lambda x: nn.functional.hardshrink(x).diag_embed().trace(),
        lambda x: torch._foreach_mul([x, x], 2)[1],
        lambda x: torch.igamma(x + 1, x),
        copy.deepcopy,
        torch.compile(lambda x: x.sin() + torch.ones(4, device=x.device), backend="openxla"),
    ]
    with pytest.warns(UserWarning, match="igamma"):  # noqa: PT031
        for device in (torch.device("xla:0"), SECOND):
            results = [call(values.to(device)) for call in calls]
            assert {result.device for result in results} == {device}
            same(results[:-1], [call(values) for call in calls[:-1]])
            same(results[-1], values.sin() + 1)


@on_two_devices
def test_a_model_split_over_two_devices_trains_like_the_cpus():
    layers, inputs, outcomes = [nn.Linear(4, 5), nn.Linear(5, 1)], torch.randn(3, 4), []
    for devices in (("cpu", "cpu"), ("xla:0", "xla:1")):
        first, second = (copy.deepcopy(m).to(d) for m, d in zip(layers, devices, strict=True))
        parameters = [*first.parameters(), *second.parameters()]
        optimizer = torch.optim.AdamW(parameters, 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            second(first(inputs.to(devices[0])).tanh().to(devices[1])).square().mean().backward()
            optimizer.step()
        outcomes.append(parameters)
    same(*outcomes)


@on_two_devices
def test_each_device_has_its_own_generator_and_memory():
    torch.manual_seed(5)
    drawn = [torch.rand(4, device=device) for device in ("xla:0", "xla:0", "xla:1")]
    same(drawn[0], drawn[2])
    assert not torch.equal(drawn[0], drawn[1])
    before = [torch.xla.memory_allocated(index) for index in range(2)]
    kept = torch.zeros(1000).to(SECOND)
    assert [torch.xla.memory_allocated(i) - before[i] for i in range(2)] == [0, kept.nbytes]
    settle()
    results = [x + 1 for x in drawn]
    torch_pjrt.sync(wait=True)
    assert (executions(), len(results)) == (2, 3)


@in_fresh_process(CPU_NUM_DEVICES="3")
def test_ranks_as_threads_each_have_a_device_and_can_be_launched_again():
    seen = {}

    def main(index, factor):
        (batch,) = pl.MpDeviceLoader([torch.tensor(index + 1.0)], "xla")
        total = xm.all_reduce(xm.REDUCE_SUM, batch * factor)
        seen[index] = (xr.global_ordinal(), xr.world_size(), total.device.index, total.item())
        assert threading.current_thread() is not threading.main_thread()

    for factor in (1, 2):
        torch_xla.launch(main, (factor,), start_method="thread")
        assert seen == {rank: (rank, 3, rank, 6 * factor) for rank in range(3)}
    assert (xr.world_size(), dist.is_initialized()) == (1, False)
    with pytest.raises(ValueError, match="4 threads need a device each, but this process has 3"):
        torch_pjrt.launch(main, processes=4, start_method="thread")


@in_fresh_process()
def test_a_thread_that_fails_frees_the_others_and_its_error_is_raised():
    def main(index, when):
        if (index, when) == (1, "before the group"):
            raise KeyError(when)
        dist.init_process_group("xla")
        if (index, when) == (1, "after it"):
            raise KeyError(when)
        x = torch.ones(1).to("xla")
        dist.all_reduce(x)
        assert x.item() == 2

    for when in ("before the group", "after it"):
        with pytest.raises(KeyError, match=when):
            torch_pjrt.launch(main, (when,), processes=2, start_method="thread")
    torch_pjrt.launch(main, ("never",), processes=2, start_method="thread")
