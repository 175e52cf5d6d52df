"""Each fault ends in a Python exception that names its cause."""

import os
import re
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import same, torchrun
from support.ranks import on_ranks, run_ranks
from support.values import blank, mine

import torch_pjrt
from torch_pjrt import _C, stores


def reduce_and_read(group=None):
    x = mine()
    dist.all_reduce(x, group=group)
    return x.cpu()


def lose_rank_one():
    kept = mine() + 1
    reduce_and_read()
    if dist.get_rank() == 1:
        if os.fork() == 0:  # Like a DataLoader's worker, it keeps its parent's sockets open.
            time.sleep(6)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    start = time.monotonic()
    with pytest.raises(RuntimeError, match=r"rank 1 died .* all_reduce #2"):
        reduce_and_read()
    assert time.monotonic() - start < 5
    with pytest.raises(RuntimeError, match="rank 1 died"):
        dist.barrier()
    with pytest.raises(RuntimeError, match="rank 1 died"):
        dist.new_group()
    same(kept * 2, (mine() + 1) * 2)


def test_a_killed_peer_is_noticed_and_leaves_no_file():
    def shared_files():
        # Tests that run meanwhile make Python's semaphores and a DataLoader's batches there.
        names = os.listdir("/dev/shm")
        return {name for name in names if not re.match(r"sem\.mp-|torch_\d+_", name)}

    before = shared_files()
    run_ranks(3, lose_rank_one, may_die=[1])
    assert shared_files() <= before


@on_ranks(4)
def test_a_stalled_peer_is_named_at_the_timeout():
    group = dist.new_group([0, 2, 3], timeout=timedelta(seconds=4))
    if dist.get_rank() != 1:
        dist.barrier(group)
    if dist.get_rank() in (0, 2):
        message = (
            rf"group '{group.group_name}': all_reduce #2 timed out .* ranks \[3\] have not arrived"
        )
        with pytest.raises(RuntimeError, match=message):
            reduce_and_read(group)
    dist.barrier()


@on_ranks(2)
def test_a_message_that_never_comes_times_out():
    group, x = dist.new_group(timeout=timedelta(seconds=2)), blank(2)
    if dist.get_rank() == 0:
        dist.recv(x, 1, group, tag=5)
        with pytest.raises(RuntimeError, match=r"recv #1 with tag 5 timed out .* ranks \[1\]"):
            x.cpu()
    dist.barrier()


@on_ranks(2, backend=None)
def test_a_rank_that_never_joins_is_named():
    if os.environ["RANK"] == "0":
        with pytest.raises(RuntimeError, match=r"could not be formed .* ranks \[1\]"):
            dist.init_process_group("xla", init_method="xla://", timeout=timedelta(seconds=1))


DISAGREEMENTS = {
    "op": (
        lambda odd: dist.all_reduce(mine(), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM),
        "MAX",
        "SUM",
    ),
    "dtype": (
        lambda odd: dist.all_reduce(mine().double() if odd else mine()),
        "float64",
        "float32",
    ),
    "size": (lambda odd: dist.all_reduce(mine(0 if odd else 6)), "of 0 ", "of 6 "),
    "root": (lambda odd: dist.broadcast(mine(), 2 if odd else 0), "root 2", "root 0"),
    "split": (
        lambda odd: dist.all_to_all_single(blank(3 + odd), mine(3), [1, 1 + odd, 1], [1, 1, 1]),
        "sending 1",
        "expecting 2",
    ),
    "call": (
        lambda odd: dist.barrier() if odd else dist.all_reduce(mine()),
        "barrier",
        "all_reduce",
    ),
}


@pytest.mark.parametrize("what", DISAGREEMENTS)
@on_ranks(3)
def test_ranks_that_disagree_all_see_both_sides(what):
    call, *sides = DISAGREEMENTS[what]
    with pytest.raises(RuntimeError, match="ranks disagree") as caught:  # noqa: PT012
        call(dist.get_rank() == 2)
        torch_pjrt.sync(wait=True)
    assert all(side in str(caught.value) for side in sides)


@on_ranks(2)
def test_a_message_of_another_size_is_refused():
    if dist.get_rank() == 0:
        dist.send(mine(5), 1)
    else:
        dist.recv(blank(4), 0)
    with pytest.raises(RuntimeError, match=r"rank 0 sent 5 float32 .* rank 1 expected 4"):
        reduce_and_read()


@on_ranks(2)
def test_ctrl_c_interrupts_a_wait_and_the_group_can_be_destroyed():
    host = dist.new_group(backend="gloo")
    reduce_and_read()
    if dist.get_rank() == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            reduce_and_read()
        dist.group.WORLD.shutdown()
    dist.barrier(host)
    with pytest.raises(RuntimeError, match="aborted by rank 0: it was interrupted"):
        torch_pjrt.wait() if dist.get_rank() == 0 else reduce_and_read()


def break_the_compiler_of_rank_one(rank):
    if rank == 1:
        os.environ["TORCH_PJRT_COMPILE_OPTIONS"] = "no_such_option=1"


@pytest.mark.compiled_only
@on_ranks(2, prepare=break_the_compiler_of_rank_one)
def test_a_collective_that_cannot_run_aborts_its_group_on_every_rank():
    with pytest.raises(RuntimeError, match="failed to compile"):
        reduce_and_read()
    assert torch.ones(1).to("xla").item() == 1


def test_a_fault_that_nothing_waits_for_fails_the_process(tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('xla')\n"
        "dist.all_reduce(torch.ones(1 + dist.get_rank(), device='xla'))\n"
        "dist.destroy_process_group()\n"
    )
    done = torchrun(2, tmp_path / "job.py", check=False)
    assert done.returncode != 0
    assert "ranks disagree" in done.stderr


@on_ranks(2)
def test_a_timeout_says_that_the_late_rank_is_compiling():
    group = dist.new_group()
    dist.barrier()
    group.set_timeout(timedelta(milliseconds=300))
    flag = f"{os.environ[stores.FILE_VARIABLE]}.compiling"
    if dist.get_rank() == 1:
        _C.set_executor("compile")
        x = mine()
        for size in range(1, 400):  # No two steps are alike, so this takes seconds to compile.
            x = torch.nn.functional.pad(x, (0, 1)).cumsum(0).sin() / size
        torch_pjrt.sync()
        Path(flag).touch()
    else:
        while not Path(flag).exists():
            time.sleep(0.01)
        time.sleep(0.3)
        with pytest.raises(RuntimeError, match=r"have not arrived; ranks \[1\] are compiling"):
            dist.barrier(group)
    dist.barrier()
