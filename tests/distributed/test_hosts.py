"""Two hosts of two ranks each, made of network namespaces."""

import ctypes
import functools
import os
import signal
import subprocess

import pytest
import torch
import torch.distributed as dist
from support import same
from support.ranks import run_ranks
from support.values import blank, everyone, mine, of

CLONE_NEWNET = 0x40000000


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


@pytest.fixture(scope="module")
def hosts():
    names = [f"torch-pjrt-{os.getpid()}-{index}" for index in range(2)]
    try:
        ip(f"netns add {names[0]}")
    except (FileNotFoundError, subprocess.CalledProcessError):
        if os.environ.get("CI"):
            raise
        pytest.skip("making network namespaces needs iproute2, and root")
    try:
        ip(f"netns add {names[1]}")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for index, name in enumerate(names):
            ip(f"-n {name} address add 10.77.0.{index + 1}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield functools.partial(enter_host, names)
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def enter_host(names, rank):
    with open(f"/run/netns/{names[rank // 2]}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
    os.environ["GLOO_SOCKET_IFNAME"] = "wire"


def exchange_everything():
    rank, count = dist.get_rank(), 1_500_001
    assert dist.group.WORLD._get_backend(torch.device("xla")).local_size == 2
    small, large, joined, received = mine(), mine(count), blank(24), blank(count)
    dist.all_gather_into_tensor(joined, small)
    dist.broadcast(small, 3)
    dist.all_reduce(large)
    dist.send(mine(count), (rank + 1) % 4)
    dist.recv(received, (rank - 1) % 4)
    same((joined, small), (everyone().flatten(), of(3)))
    same((large, received), (everyone(count).sum(0), of((rank - 1) % 4, count)))
    across = dist.new_group([1, 2])
    if rank == 1:  # It leaves at once, and its message must still arrive.
        dist.send(mine(count), 2, across)
    elif rank == 2:
        dist.recv(received, 1, across)
        same(received, of(1, count))


def test_collectives_across_hosts(hosts):
    run_ranks(4, exchange_everything, prepare=hosts)


def suffer(fault):
    dist.barrier()
    # A rank that died at once could take its part of the barrier with it, still unsent.
    for peer in (2, 3) if dist.get_rank() < 2 else (0, 1):
        (dist.send if dist.get_rank() < 2 else dist.recv)(torch.zeros(1), peer)
    if fault == "death" and dist.get_rank() >= 2:
        os.kill(os.getpid(), signal.SIGKILL)
    x = mine(5 if dist.get_rank() == 3 else 6) if fault == "disagreement" else mine()
    dist.all_reduce(x)
    with pytest.raises(
        RuntimeError, match={"death": "rank [23] died", "disagreement": "of 5 float32"}[fault]
    ):
        x.cpu()


@pytest.mark.parametrize("fault", ["death", "disagreement"])
def test_faults_cross_hosts(hosts, fault):
    run_ranks(
        4,
        suffer,
        prepare=hosts,
        may_die=[2, 3] if fault == "death" else [],
        fault=fault,
        timeout=60,
    )
