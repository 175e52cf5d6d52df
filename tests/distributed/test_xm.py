"""PyTorch/XLA's collectives and launcher."""

import copy
import math
import sys

import pytest
import torch
import torch.distributed as dist
from support import executions, run_command, same, settle, torchrun
from support.modes import MODES, in_mode
from support.ranks import on_ranks
from support.values import blank, everyone, mine, of

import torch_xla.core.functions as xf
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

WORLD = 3


@pytest.mark.parametrize("mode", MODES)
@on_ranks(WORLD, backend=None)
def test_collectives_need_no_process_group(mode):
    rank = xr.global_ordinal()

    def call_all(x, pair, out, spread):
        table = x.view(2, 3)
        xm.all_reduce(xm.REDUCE_MAX, pair, scale=2.0)
        xm.all_gather(x, output=out)
        xm.collective_broadcast(spread, 1)
        return [
            xm.all_reduce(xm.REDUCE_MUL, x),
            xm.all_reduce(xm.REDUCE_SUM, x, groups=[[2, 0], [1]]),
            xm.all_gather(table, -1),
            xm.all_gather(x, groups=[[2, 0], [1]]),
            xm.reduce_scatter(xm.REDUCE_SUM, table, 0.5, 1, WORLD),
            xm.all_to_all(table, 1, 0, WORLD),
            xm.collective_permute(x, [[0, 1], [1, 2]]),
            *xm.all_gather_bucketized([x[0], x[:2]]),
        ]

    x, pair, out = mine(), [mine(2), mine(3)], blank(6 * WORLD)
    spread = [mine() if rank == 1 else mine() * math.nan]
    settle()
    tables, members = everyone().view(WORLD, 2, 3), [1] if rank == 1 else [2, 0]
    expected = [
        everyone().prod(0),
        everyone()[members].sum(0),
        torch.cat(list(tables), -1),
        everyone()[members].flatten(),
        tables.sum(0)[:, rank, None] / 2,
        tables[:, :, rank].reshape(-1, 1),
        of(rank - 1) if rank else torch.zeros(6),
        everyone(1).flatten(),
        everyone(2).flatten(),
    ]
    same(in_mode(mode, call_all)(x, pair, out, spread), expected)
    same(
        (x, pair, out, spread),
        (of(rank), [2 * of(2, 2), 2 * of(2, 3)], everyone().flatten(), [of(1)]),
    )
    assert executions() == 1


@on_ranks(2)
def test_collectives_outlive_a_process_group():
    for _ in range(2):
        same(xm.all_reduce(xm.REDUCE_SUM, mine()), everyone().sum(0))
        if dist.is_initialized():
            dist.destroy_process_group()


@on_ranks(WORLD, backend=None)
def test_host_collectives():
    rank = xr.global_ordinal()
    assert xm.rendezvous("tag", b"x" * rank) == [b"", b"x", b"xx"]
    assert xm.mesh_reduce("tag", range(rank), lambda all_: sum(map(len, all_))) == 3
    same(xm.mesh_reduce("tag", mine(), torch.stack), everyone())
    assert xm.do_on_ordinals(lambda x: x.is_cpu, (mine(),), (1,)) is (True if rank == 1 else None)


@on_ranks(WORLD, backend=None)
def test_channels_around_a_ring():
    rank = xr.global_ordinal()
    for step in range(3):
        xm.send(mine() + step, rank)
        same(xm.recv(blank(6), (rank - 1) % WORLD), of((rank - 1) % WORLD) + step)


@on_ranks(2, backend=None)
def test_optimizer_step_averages_the_gradients():
    torch.manual_seed(xr.global_ordinal())
    model = torch.nn.Linear(6, 1, bias=False).to("xla")
    xm.broadcast_master_param(model)
    before = xm.mesh_reduce("weights", model.weight, lambda weights: weights[0])
    model(mine()).sum().backward()
    xm.optimizer_step(torch.optim.SGD(model.parameters(), lr=1))
    same(model.weight, before - everyone().mean(0))


@on_ranks(2, backend=None)
def test_gradients_of_the_functions():
    rank = xr.global_ordinal()
    gradients = {"sum": torch.ones(6), "mul": of(1 - rank), "max": torch.full((6,), float(rank))}
    for reduction, expected in gradients.items():
        x = mine().requires_grad_()
        xf.all_reduce(reduction, x, scale=3).sum().backward()
        same(x.grad, 3 * expected)
    x = mine().requires_grad_()
    xf.all_gather(x).square().sum().backward()
    same(x.grad, 2 * of(rank))
    source = torch.Generator().manual_seed(0)
    w, xs = torch.randn(3, 4, generator=source), torch.randn(2, 4, 6, generator=source)
    same(
        xf.distributed_mm(w.chunk(2, 1)[rank].to("xla"), xs[rank].to("xla"), split=2), w @ xs[rank]
    )


@on_ranks(2, backend=None)
def test_sync_batch_norm_equals_batch_norm_of_the_whole_batch():
    whole, weights, rank = (
        torch.randn(8, 3, 5).requires_grad_(),
        torch.randn(8, 3, 5),
        xr.global_ordinal(),
    )
    expected = torch.nn.functional.batch_norm(whole, None, None, training=True)
    (expected * weights).sum().backward()
    own, norm = (
        copy.deepcopy(whole.detach().chunk(2)[rank]).to("xla").requires_grad_(),
        xf.SyncBatchNorm(3),
    )
    actual = norm.to("xla")(own)
    (actual * weights.chunk(2)[rank].to("xla")).sum().backward()
    same((actual, own.grad), (expected.chunk(2)[rank], whole.grad.chunk(2)[rank]))
    same(norm.running_mean, 0.1 * whole.mean((0, 2)))


def test_bad_arguments():
    x = mine()
    with pytest.raises(ValueError, match="'median'"):
        xm.all_reduce("median", x)
    with pytest.raises(ValueError, match="groups of distinct ranks"):
        xm.all_reduce(xm.REDUCE_SUM, x, groups=[[0, 1]])
    with pytest.raises(TypeError, match="expected a tensor or a list"):
        xm.all_gather("text")
    with pytest.raises(TypeError, match="expected bytes"):
        xm.rendezvous("tag", "text")


LAUNCHED = """
import sys, torch, torch.distributed as dist, torch_xla, torch_xla.core.xla_model as xm

def main(index, mode):
    if mode == "fail" and index == 1:
        raise ValueError("rank one gives up")
    x = xm.all_reduce(xm.REDUCE_SUM, torch.tensor(index + 1, device="xla"))
    dist.init_process_group("xla", init_method="xla://" if mode == "fork" else None)
    dist.all_reduce(x)
    if index == 0:
        print(torch_xla.runtime.world_size(), x.item())

if __name__ == "__main__":
    torch_xla.launch(main, sys.argv[1:], start_method="fork" if sys.argv[1] == "fork" else "spawn")
"""


@pytest.mark.parametrize("mode", ["spawn", "fork", "torchrun", "fail"])
def test_launch(tmp_path, mode):
    script = tmp_path / "job.py"
    script.write_text(LAUNCHED)
    if mode == "torchrun":
        done = torchrun(2, script, mode)
    else:
        done = run_command(
            [sys.executable, script, mode], {"CPU_NUM_DEVICES": "2"}, check=mode != "fail"
        )
    assert (
        "ValueError: rank one gives up" in done.stderr if mode == "fail" else done.stdout == "2 6\n"
    )
