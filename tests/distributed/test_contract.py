"""What launchers and libraries expect of any process group."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import run_command, same
from support.ranks import on_ranks
from support.values import everyone, mine
from torch import nn
from torch.distributed import pipelining

import torch_xla.core.xla_model as xm
from torch_pjrt.distributed.launcher import free_ports


@on_ranks(2)
def test_the_group_wins_over_variables_that_count_nodes():
    os.environ.update(RANK="0", WORLD_SIZE="1")
    same(xm.all_reduce("sum", mine()), everyone().sum(0))


@on_ranks(2)
def test_debugging_in_detail():
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    x, group = mine(), dist.new_group()
    dist.all_reduce(x, group=group)
    same(x, everyone().sum(0))
    with pytest.raises(RuntimeError, match="mismatch between collectives"):
        dist.all_reduce(mine(2 + dist.get_rank()), group=group)


@on_ranks(2)
def test_sequence_numbers_count_collectives():
    group = dist.new_group()
    dist.all_reduce(mine(), group=group)
    dist.barrier(group)
    assert group._get_backend(torch.device("xla"))._get_sequence_number_for_group() == 2


@on_ranks(2, backend=None)
def test_a_device_id_chooses_the_backend():
    dist.init_process_group(init_method="xla://", device_id=torch.device("xla", 0))
    x = mine()
    dist.all_reduce(x, group=dist.new_group())
    dist.barrier()
    same(x, everyone().sum(0))
    assert dist.get_backend() == "xla"


@on_ranks(2)
def test_a_barrier_has_a_timeout_of_its_own():
    group = dist.new_group()
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match=r"after 300 ms: ranks \[1\] have not arrived"):
            dist.barrier(group, timeout=timedelta(seconds=0.3))
    else:
        time.sleep(0.5)
    dist.barrier()


@on_ranks(3)
def test_sync_batch_norm_is_that_of_the_whole_batch():
    own = [slice(0, 5), slice(5, 5), slice(5, 8)][dist.get_rank()]
    for momentum in (0.3, None):
        whole = nn.BatchNorm1d(3, momentum=momentum)
        norm = nn.SyncBatchNorm(3, momentum=momentum).to("xla")
        for _ in range(2):
            batch, grad = (torch.randn(8, 3, 4) + 3).requires_grad_(), torch.randn(8, 3, 4)
            part = batch.detach()[own].to("xla").requires_grad_()
            expected, actual = whole(batch), norm(part)
            expected.backward(grad)
            actual.backward(grad[own].to("xla"))
            same((actual, part.grad), (expected[own], batch.grad[own]))
        dist.all_reduce(norm.weight.grad)
        same((norm.weight.grad, norm.state_dict()), (whole.weight.grad, whole.state_dict()))


@on_ranks(2)
def test_pipeline_schedules_give_the_whole_models_gradients():
    def loss_of(output, target):
        return (output - target).square().sum()

    rank, (x, y) = dist.get_rank(), torch.randn(2, 8, 5)
    for schedule in (pipelining.ScheduleGPipe, pipelining.Schedule1F1B):
        layers = [nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(2)]
        expected = torch.autograd.grad(loss_of(layers[1](layers[0](x)), y), layers[rank][0].weight)
        stage = pipelining.PipelineStage(layers[rank].to("xla"), rank, 2, torch.device("xla"))
        step = schedule(stage, 4, loss_fn=loss_of, scale_grads=False).step
        step(x.to("xla")) if rank == 0 else step(target=y.to("xla"))
        same(layers[rank][0].weight.grad, expected[0])


# Rank 0 is busy when rank 1 fails, so its agent does not count that restart.
FAILING_ONCE = """
import datetime, os, sys, time, torch, torch.distributed as dist
is_first = not os.path.exists(sys.argv[1])
dist.init_process_group("xla", init_method="xla://", timeout=datetime.timedelta(seconds=60))
x = torch.ones(1, device="xla")
dist.all_reduce(x)
total = x.item()
if is_first and dist.get_rank() == 1:
    open(sys.argv[1], "w").close()
    os._exit(3)
time.sleep(100 if is_first else 0)
print(os.environ["TORCHELASTIC_RESTART_COUNT"], total)
"""


def test_a_job_of_two_nodes_forms_again_after_a_restart(tmp_path):
    (tmp_path / "job.py").write_text(FAILING_ONCE)
    options = "--nnodes 2 --max-restarts 1 --monitor-interval 0.5 --rdzv-backend c10d --rdzv-id job"
    options += f" --rdzv-endpoint 127.0.0.1:{free_ports(1)[0]} --local-addr 127.0.0.1"

    def run_agent(is_host):
        launcher = [sys.executable, "-m", "torch.distributed.run", *options.split()]
        job = [f"--rdzv-conf=is_host={is_host}", tmp_path / "job.py", tmp_path / "failed"]
        return run_command([*launcher, *job], {"GLOO_SOCKET_IFNAME": "lo"}, timeout=150).stdout

    with ThreadPoolExecutor(2) as agents:
        assert sorted(agents.map(run_agent, (1, 0))) == ["0 2.0\n", "1 2.0\n"]
