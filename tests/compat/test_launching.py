"""xmp.spawn and its kin. Ranks are forked from a fresh process, which is quick."""

import os
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import counter, run_command, same
from support.fresh import in_fresh_process
from support.ranks import on_ranks

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from torch_xla._internal.pjrt import run_multiprocess
from torch_xla.distributed.xla_backend import ProcessGroupXla
from torch_xla.test.test_utils import mp_test
from torch_xla.utils import serialization


def coordinates(scale):
    total = xm.all_reduce(xm.REDUCE_SUM, torch.tensor([xr.global_ordinal() * scale]).to("xla"))
    places = {xr.global_ordinal(), xr.local_ordinal(), xr.process_index(), xm.get_local_ordinal()}
    sizes = {xr.world_size(), xr.process_count(), xr.local_process_count()}
    sizes |= {xr.global_device_count(), xr.local_device_count(), xr.global_runtime_device_count()}
    own = {xr.addressable_device_count(), xr.addressable_runtime_device_count()}
    return total.item(), places, sizes, own, torch_xla.real_devices()


@in_fresh_process(CPU_NUM_DEVICES="3")
def test_each_device_gets_a_process_and_its_result_comes_back():
    assert run_multiprocess(coordinates, start_method="fork", scale=10) == {
        rank: (30, {rank}, {3}, {1}, [f"CPU:{rank}"]) for rank in range(3)
    }


@in_fresh_process(CPU_NUM_DEVICES="2")
def test_the_first_exception_is_raised_again_as_it_was():
    def main(index):
        xm.rendezvous("started")
        if index == 1:
            raise KeyError("missing on rank 1")
        xm.rendezvous("never")

    with pytest.raises(KeyError, match="missing on rank 1") as raised:
        xmp.spawn(main, start_method="fork")
    assert "Traceback" in str(raised.value.__cause__)
    with pytest.raises(Exception, match="exit code 3"):
        xmp.spawn(lambda _: os._exit(3), start_method="fork")


def test_one_process_is_this_one_and_other_counts_are_refused():
    calls = []
    assert xmp.spawn(lambda *given: calls.append(given), ("a",), nprocs=1, join=False) is None
    torch_xla.launch(lambda *given: calls.append(given), ("b",), debug_single_process=True)
    assert calls == [(0, "a"), (0, "b")]
    with pytest.raises(ValueError, match="got 8"):
        xmp.spawn(print, nprocs=8)
    torch.ones(1, device="xla")
    with pytest.raises(RuntimeError, match="already initialized"):
        xmp.spawn(print)


@in_fresh_process(CPU_NUM_DEVICES="2")
def test_forked_ranks_take_turns():
    serial, wrapped = xmp.MpSerialExecutor(), xmp.MpModelWrapper(torch.nn.Linear(2, 2))

    def turn():
        start = time.monotonic()
        time.sleep(0.2)
        return start, time.monotonic()

    def main():
        xm.rendezvous("together")
        return serial.run(turn), wrapped.to(torch_xla.device()).weight.is_xla

    first, second = sorted(run_multiprocess(main, start_method="fork").values())
    assert first[0][1] <= second[0][0]
    assert first[1] is second[1] is True


SCRIPT = """
import torch, torch_xla.core.xla_model as xm, torch_xla.distributed.xla_multiprocessing as xmp

def main(index, wrapped):
    model = wrapped.to(xm.xla_device())
    total = xm.all_reduce("sum", model.weight.detach() * 0 + index + 1)
    xm.add_step_closure(lambda: xm.master_print("total", total.item()), run_async=True)
    xm.mark_step()

if __name__ == "__main__":
    xmp.spawn(main, args=(xmp.MpModelWrapper(torch.nn.Linear(1, 1)),))
"""


def test_a_script_spawns_its_ranks(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = run_command([sys.executable, tmp_path / "script.py"], {"CPU_NUM_DEVICES": "2"})
    assert (done.stdout, done.stderr) == ("total 3.0\n", "")


@in_fresh_process()
def test_mp_test_runs_in_a_child_and_reports_its_failure():
    @mp_test
    def check(parent, expected):
        assert (os.getpid() != parent, torch.ones(1, device="xla").item()) == (True, expected)

    check(os.getpid(), 1)
    with pytest.raises(AssertionError, match="check ended with exit status 1"):
        check(os.getpid(), expected=2)


@on_ranks(2)
def test_process_group_xla_recognises_groups_and_makes_them():
    options = {"xla_pg_options": {"mesh": [[0, 1]]}}
    assert isinstance(dist.group.WORLD, ProcessGroupXla)
    assert isinstance(dist.new_group([0, 1], pg_options=options), ProcessGroupXla)
    assert not isinstance(dist.new_group(backend="gloo"), ProcessGroupXla)
    store = dist.PrefixStore("own", dist.distributed_c10d._get_default_store())
    group = ProcessGroupXla(store, dist.get_rank(), 2, timedelta(seconds=60))
    x = torch.ones(2).to("xla")
    group.allreduce([x]).wait()
    same(x, torch.full((2,), 2.0))
    assert counter("xla::AllReduce") == 1
    torch.compile(lambda t: xm.all_reduce("sum", t), backend="openxla", fullgraph=True)(x)
    assert counter("xla::all_reduce") == 1


@on_ranks(2, backend=None)
def test_the_list_forms_and_the_remaining_reductions():
    rank = xr.global_ordinal()
    own = torch.tensor([6, 3], dtype=torch.int32).roll(rank).to("xla")
    for reduction, expected in [(xm.REDUCE_AND, 2), (xm.REDUCE_OR, 7), (xm.REDUCE_MIN, 3)]:
        assert xm.all_reduce(reduction, own).tolist() == [expected] * 2
    shares = xm.reduce_scatter_bucketized(xm.REDUCE_SUM, [own, own * 2], 1.0, 0, 2)
    assert [share.tolist() for share in shares] == [[9], [18]]
    weight = torch.nn.Parameter(torch.zeros(2).to("xla"))
    weight.grad = own.float()
    xm.reduce_gradients(torch.optim.SGD([weight]))
    xm.all_reduce_bucketized_gradients([weight.grad], 2.0, None, True)
    assert weight.grad.tolist() == [18, 18]
    assert xm.xla_rendezvous(bytes([rank])) == [b"\0", b"\1"]
    with pytest.raises(ValueError, match="all 2 ranks"):
        xm.xla_rendezvous(ordinals=[0])


@on_ranks(2, backend=None)
def test_replication_can_be_turned_off_and_on():
    device, x = torch_xla.device(), torch.ones(1).to("xla")
    for devices, size in [([], 1), (xm.get_xla_supported_devices(), 2)]:
        xm.set_replication(device, devices)
        assert xr.world_size() == xm.all_reduce("sum", x).item() == xm.mesh_reduce("n", 1, sum)
        assert xr.world_size() == size


@on_ranks(2, backend=None)
def test_every_rank_computes_a_checkpoint_and_the_master_writes_it(tmp_path):
    rank = xr.global_ordinal()
    for name, save in [("whole", xm.save), ("split", serialization.save)]:
        total = xm.all_reduce("sum", torch.tensor([rank + 1.0]).to("xla"))
        save({"total": total}, tmp_path / f"{name}{rank}")
        save({"total": total}, tmp_path / f"{name}-all{rank}", master_only=False)
        assert (tmp_path / f"{name}{rank}").exists() == (rank == 0)
        assert serialization.load(tmp_path / f"{name}-all{rank}")["total"].tolist() == [3]
    assert counter("WatchdogCut") == 0
