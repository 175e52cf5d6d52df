"""Forming, using and ending groups."""

import os
import resource
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from support import compilations, counter, same, settle, torchrun
from support.ranks import on_ranks, run_ranks
from support.values import everyone, mine, of

import torch_pjrt
from torch_pjrt import _C


def check_all_reduce(count=6, device="xla"):
    x = of(dist.get_rank(), count).to(device)
    dist.all_reduce(x)
    same(x, everyone(count).sum(0))


@on_ranks(2, backend="cpu:gloo,xla:xla")
def test_gloo_may_serve_the_cpu():
    check_all_reduce(device="cpu")
    check_all_reduce()
    dist.barrier()
    assert dist.group.WORLD.name() == ("gloo" if torch.__version__ < "2.14" else "custom")
    assert dist.group.WORLD._get_backend(torch.device("cpu")).name() == "gloo"


@on_ranks(2, backend=None)
def test_groups_can_be_destroyed_and_made_again():
    descriptors = []
    for method in ("xla://", "pjrt://", "xla://"):
        dist.init_process_group("xla", init_method=method)
        x, old = mine(), dist.group.WORLD
        dist.all_reduce(x, group=dist.new_group())
        dist.destroy_process_group()
        same(x, everyone().sum(0))
        with pytest.raises(RuntimeError, match="has been destroyed"):
            old.allreduce([x])
        descriptors.append(len(os.listdir("/proc/self/fd")))
    assert descriptors[1] == descriptors[2]


@on_ranks(3)
def test_two_groups_in_opposite_orders():
    jobs = [(mine(2**19), dist.new_group()) for _ in range(2)]
    for x, group in jobs if dist.get_rank() == 0 else jobs[::-1]:
        dist.all_reduce(x, dist.ReduceOp.MAX, group, async_op=True)
    same([x for x, _ in jobs], [of(2, 2**19)] * 2)


def test_a_barrier_waits_for_every_rank(tmp_path):
    run_ranks(3, touch_then_meet, folder=tmp_path)


def touch_then_meet(folder):
    time.sleep(0.3 * dist.get_rank())
    (folder / str(dist.get_rank())).touch()
    dist.barrier()
    assert len(list(folder.iterdir())) == 3


@on_ranks(2)
def test_the_watchdog_launches_a_collective_that_a_peer_waits_for():
    host, x = dist.new_group(backend="gloo"), mine()
    dist.all_reduce(x)
    if dist.get_rank() == 0:
        same(x, everyone().sum(0))
    dist.barrier(host)
    assert counter("WatchdogCut") == dist.get_rank()


@on_ranks(8)
def test_eight_ranks_finish_ten_thousand_collectives():
    x = torch.zeros(4, dtype=torch.int64).to("xla")
    for _ in range(1000):
        for _ in range(10):
            dist.all_reduce(x.add_(dist.get_rank()), dist.ReduceOp.MAX)
        torch_pjrt.sync()
    assert x.tolist() == [70_000] * 4


@on_ranks(2)
def test_ranks_divide_the_cores():
    check_all_reduce()
    names = [task.read_text().strip() for task in Path("/proc/self/task").glob("*/comm")]
    assert names.count("tf_XLAEigen") == max(len(os.sched_getaffinity(0)) // 2, 1)


def forbid_large_files(rank):
    if rank == 2:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**18, 2**18))


@on_ranks(3, backend=None, prepare=forbid_large_files)
def test_without_shared_memory_ranks_fall_back_to_gloo_and_say_so_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dist.init_process_group("xla", init_method="xla://")
        dist.new_group()
    said = ["shared memory is unavailable" in str(warning.message) for warning in caught]
    assert said == ([True] if dist.get_rank() == 2 else [])
    assert (
        dist.group.WORLD._get_backend(torch.device("xla")).local_size == [2, 2, 1][dist.get_rank()]
    )
    check_all_reduce(3_000_000)


RESTARTING = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("xla", init_method=sys.argv[1])
x = torch.ones(2, device="xla")
dist.all_reduce(x)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    x.cpu()
    if dist.get_rank() == 1:
        os._exit(3)
dist.all_reduce(x)
if dist.get_rank() == 0:  # The other rank just exits, which must launch its collectives.
    print("attempt", os.environ["TORCHELASTIC_RESTART_COUNT"], x.tolist())
"""


@pytest.mark.parametrize("method", ["env://", "xla://"])
def test_torchrun_restarts(tmp_path, method):
    (tmp_path / "job.py").write_text(RESTARTING)
    assert (
        torchrun(2, "--max-restarts=1", tmp_path / "job.py", method).stdout
        == "attempt 1 [4.0, 4.0]\n"
    )


@on_ranks(2, backend="gloo")
def test_a_compiled_broadcast_of_cpu_tensors_still_works():
    def spread(x):
        dist.broadcast(x, 1)
        return x + 1

    same(torch.compile(spread, backend="aot_eager")(of(dist.get_rank())), of(1) + 1)


@on_ranks(2)
def test_a_new_group_runs_the_programs_of_an_old_one():
    def step(first, second):
        x, y, received = mine(), mine(), mine()
        dist.all_reduce(x, group=first)
        dist.all_reduce(y, dist.ReduceOp.MAX, second)
        dist.send(y, 1 - dist.get_rank(), second)
        dist.recv(received, 1 - dist.get_rank(), second)
        same(x + received, everyone().sum(0) + of(1))

    old = [dist.new_group(), dist.new_group()]
    step(*old)
    dist.destroy_process_group(old[0])
    settle()
    step(dist.new_group(), dist.new_group())
    step(old[1], None)
    assert compilations() == 0


@on_ranks(2)
def test_a_new_group_runs_the_compiled_graphs_of_an_old_one():
    @torch.compile(backend="openxla")
    def step(x, first, second):
        return functional.all_reduce(x * 2, "sum", first) + functional.all_reduce(x, "max", second)

    for _ in range(2):
        groups = dist.new_group(), dist.new_group()
        settle()
        same(step(mine(), *groups), 2 * everyone().sum(0) + everyone().amax(0))
        counts = [counter("DynamoExtractCompiledGraph"), compilations()]
        for group in groups:
            dist.destroy_process_group(group)
    assert counts == [1, 0]


@on_ranks(2)
def test_ranks_that_start_on_one_core_keep_their_affinity():
    _C.set_executor("auto")
    x, allowed = mine(), os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    dist.barrier()
    os.sched_setaffinity(0, allowed)
    for _ in range(50):
        dist.all_reduce(x, dist.ReduceOp.MAX)
        torch_pjrt.sync(wait=True)
    assert os.sched_getaffinity(0) == allowed
    same(x, everyone().amax(0))


@on_ranks(2)
def test_a_small_collective_is_left_to_the_launcher_only_if_a_peer_is_late():
    _C.set_executor("auto")
    x, signals = mine(), dist.new_group(backend="gloo")
    if dist.get_rank() == 1:
        dist.barrier(signals)
    dist.all_reduce(x)
    torch_pjrt.sync()
    assert _C.state_of(x) == ["launched", "computed"][dist.get_rank()]
    if dist.get_rank() == 0:
        dist.barrier(signals)
    same(x, everyone().sum(0))
