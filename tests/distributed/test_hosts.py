"""Groups of several hosts: their results, what they cost, and their faults."""

import contextlib
import functools
import itertools
import os
import signal
import subprocess
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import same
from support.hosts import ip, make_hosts, measure_costs
from support.ranks import run_ranks
from support.values import blank, everyone, mine, of
from torch.distributed import ReduceOp

import torch_pjrt
from torch_pjrt import _C

PAIRS = (0, 0, 1, 1)


@pytest.fixture
def hosts():
    with contextlib.ExitStack() as cleanup:

        def make(layout):
            try:
                return cleanup.enter_context(make_hosts(*layout))
            except (FileNotFoundError, subprocess.CalledProcessError):
                if os.environ.get("CI"):
                    raise
                pytest.skip("making network namespaces needs iproute2, and root")

        yield make


def move_arrays(count, device):
    rank, size = dist.get_rank(), dist.get_world_size()
    counts = [count * (each % 3) for each in range(size)]
    for root in (0, size - 2):
        array, total = of(rank, count).to(device), of(rank, count).to(device)
        dist.broadcast(array, root)
        dist.reduce(total, root)
        same(array, of(root, count))
        same(total, everyone(count).sum(0) if rank == root else of(rank, count))
        parts = [torch.zeros(count).to(device) for _ in range(size)] if rank == root else None
        dist.gather(of(rank, count).to(device), parts, root)
        dist.scatter(array, [part + 1 for part in parts] if parts else None, root)
        same(array, of(rank, count) + 1)
    parts = [torch.zeros(each).to(device) for each in counts]
    dist.all_gather(parts, of(rank, counts[rank]).to(device))
    same(parts, [of(each, counts[each]) for each in range(size)])
    dist.reduce_scatter(parts[rank], [of(rank, each).to(device) for each in counts])
    same(parts[rank], everyone(counts[rank]).sum(0))
    swapped = torch.zeros(size * counts[rank]).to(device)
    sent = torch.cat([of(rank, each) for each in counts]).to(device)
    dist.all_to_all_single(swapped, sent, [counts[rank]] * size, counts)
    same(swapped, everyone(counts[rank]).flatten())


def reduce_arrays(count):
    rank, size = dist.get_rank(), dist.get_world_size()
    # Sums of these are exact in float32, and neither fit int8 nor are exact in a half type.
    table = torch.randint(-120, 120, (size, count), generator=torch.manual_seed(1))
    for dtype, op in itertools.product(
        (torch.float32, torch.bfloat16, torch.int8, torch.complex64), (ReduceOp.SUM, ReduceOp.AVG)
    ):
        total = table.sum(0) / (size if op == ReduceOp.AVG else 1)
        array, share = table[rank].to("xla", dtype), blank(count // size).to(dtype)
        dist.reduce_scatter_tensor(share, array, op)
        dist.all_reduce(array, op)
        expected = (total.long() if dtype == torch.int8 else total).to(dtype)
        assert torch.equal(array.cpu(), expected), (dtype, op)
        assert torch.equal(share.cpu(), expected.chunk(size)[rank]), (dtype, op)
    table = table.float().masked_fill(table == 7, torch.nan)
    array = table[rank].to("xla")
    dist.all_reduce(array, ReduceOp.MAX)
    torch.testing.assert_close(array.cpu(), table.amax(0), equal_nan=True)


def exchange_everything(layout):
    rank, size = dist.get_rank(), dist.get_world_size()
    backend = dist.group.WORLD._get_backend(torch.device("xla"))
    assert backend.local_size == layout.count(layout[rank])
    for count in (0, 60, 600_000):
        move_arrays(count, "xla")
        reduce_arrays(count)
    move_arrays(7, "cpu")
    count = 1_500_001
    received = blank(count)
    dist.send(mine(count), (rank + 1) % size)
    dist.recv(received, (rank - 1) % size)
    same(received, of((rank - 1) % size, count))
    across = dist.new_group([1, 2])
    if rank == 1:  # It leaves at once, and its message must still arrive.
        dist.send(mine(count), 2, across)
    elif rank == 2:
        assert dist.recv(received, group=across) == 1
        same(received, of(1, count))


@pytest.mark.parametrize("layout", [(0, 1, 2, 3, 4, 5), (0, 1, 0, 1), (0, 0, 1, 2, 0)], ids=str)
def test_collectives_across_hosts(hosts, layout):
    run_ranks(len(layout), exchange_everything, prepare=hosts(layout), layout=layout)


def test_a_ranks_costs_do_not_grow_with_the_job(hosts):
    few, many = (
        run_ranks(len(layout), measure_costs, prepare=hosts(layout))
        for layout in (PAIRS, (*PAIRS, 2, 2, 3, 3))
    )
    for own, alike in zip(many, itertools.cycle(few)):
        assert own.transport_threads == alike.transport_threads > 0
        assert own.ring_bytes == alike.ring_bytes > 0
    # A leader has one partner among two hosts, and three among four. Each takes three sockets.
    assert [each.sockets for each in many] == [few[0].sockets + 6, few[1].sockets] * 4
    assert all(1 <= each.arrays_sent < 2 for each in few + many)
    assert len({each.checksum for each in many}) == 1


def reduce_beside_a_long_computation():
    _C.set_executor("interpret")
    count, weights = 1 << 20, torch.ones(2048, 2048).to("xla")
    arrays, signals = [mine(count), mine(count)], dist.new_group(backend="gloo")
    for array in arrays:
        dist.all_reduce(array)
    for _ in range(20 if dist.get_rank() == 0 else 0):
        weights = weights @ weights / 2048
    torch_pjrt.sync(wait=dist.get_rank() != 0)
    dist.barrier(signals)
    assert dist.get_rank() != 0 or _C.state_of(weights) == "launched"
    same(arrays, [everyone(count).sum(0)] * 2)


def test_collectives_complete_while_a_leader_computes(hosts):
    run_ranks(3, reduce_beside_a_long_computation, prepare=hosts((0, 0, 1)))


def expect_failure(pattern, group=None, count=6):
    with pytest.raises(RuntimeError, match=pattern):  # noqa: PT012
        for _ in range(10_000):
            array = mine(count)
            dist.all_reduce(array, group=group)
            array.cpu()


def lose_ranks(victims, elements):
    dist.barrier()
    if dist.get_rank() in victims:
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGKILL)).start()
    expect_failure(f"rank {victims} died", count=elements)
    same(mine() + 1, of(dist.get_rank()) + 1)
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("layout", "victims", "count"),
    [
        (PAIRS, [2], 6),
        (PAIRS, [3], 1 << 22),
        (PAIRS, [2, 3], 1 << 22),
        ((0, 1, 2), [1], 1 << 23),
        ((0, 1, 2, 3, 4, 5), [3], 6),
    ],
    ids=["leader", "follower", "host", "inside Gloo's sum", "no partner of rank 0"],
)
def test_a_killed_rank_is_named_on_every_host(hosts, layout, victims, count):
    run_ranks(
        len(layout),
        lose_ranks,
        prepare=hosts(layout),
        may_die=victims,
        timeout=60,
        victims=victims,
        elements=count,
    )


def wait_for_the_dead():
    dist.barrier()
    if dist.get_rank() == 1:
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match=r"rank 1 died .* recv #1"):
        dist.recv(torch.zeros(1), 1)


def test_a_receive_notices_a_death_on_another_host(hosts):
    run_ranks(2, wait_for_the_dead, prepare=hosts((0, 1)), may_die=[1], timeout=60)


def send_to_the_dead():
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(1)
    with pytest.raises(RuntimeError, match=r"rank 1 died .* a send"):  # noqa: PT012
        dist.send(torch.zeros(1), 1)
        dist.destroy_process_group()


def test_a_message_that_no_host_takes_is_an_error(hosts):
    run_ranks(2, send_to_the_dead, prepare=hosts((0, 1)), may_die=[1], timeout=60)


def send_before_the_link_is_back():
    dist.barrier()
    if dist.get_rank() == 0:
        ip("link set wire down")  # So that connecting fails at once.
        threading.Timer(1, ip, ("link set wire up",)).start()
        dist.send(of(0), 1)
    else:
        received = torch.zeros_like(of(0))
        dist.recv(received, 0)
        same(received, of(0))
    dist.destroy_process_group()


def test_a_host_that_is_out_of_reach_for_a_while_is_not_dead(hosts):
    run_ranks(2, send_before_the_link_is_back, prepare=hosts((0, 1)), timeout=60)


def lose_a_host_and_its_address(call):
    dist.barrier()
    if dist.get_rank() == 1:
        if call == "recv":
            dist.send(of(1), 2)
        time.sleep(1)
        # As when a container is removed. The shell outlives this process by a moment.
        subprocess.Popen(["sh", "-c", "sleep 0.3; ip link set wire down"])
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(3)
    if call == "all_reduce":
        expect_failure("rank 1 died")
    elif dist.get_rank() == 2:
        dist.recv(torch.zeros_like(of(1)), 1)
        with pytest.raises(RuntimeError, match="rank 1 died"):
            dist.recv(torch.zeros(1), 1)


@pytest.mark.parametrize("call", ["all_reduce", "recv"])
def test_a_dead_rank_is_named_though_its_address_has_gone(hosts, call):
    layout = (0, 1, 0)
    run_ranks(
        3, lose_a_host_and_its_address, prepare=hosts(layout), may_die=[1], timeout=60, call=call
    )


def test_collectives_across_hosts_that_have_only_ipv6(hosts):
    layout = (0, 1, 2, 0)
    network = hosts(layout)
    if not Path("/proc/net/if_inet6").exists():
        pytest.skip("this kernel has no IPv6")
    for host in set(layout):
        ip(f"-n {network.name}-{host} -4 address flush dev wire")
        ip(f"-n {network.name}-{host} address add fd77::{host + 1}/64 dev wire nodad")
    run_ranks(len(layout), exchange_everything, prepare=network, layout=layout)


def send_both_ways():
    peer, received = 1 - dist.get_rank(), torch.zeros_like(of(0))
    dist.send(of(dist.get_rank()), peer)
    dist.recv(received, peer)
    same(received, of(peer))
    dist.barrier()


def leave_rank_0_its_loopback(network, rank):
    network(rank)
    if rank == 0:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def test_a_host_that_knows_itself_only_by_its_loopback_is_reached(hosts):
    prepare = functools.partial(leave_rank_0_its_loopback, hosts((0, 1)))
    run_ranks(2, send_both_ways, prepare=prepare, timeout=60)


def impatient_group():
    group = dist.new_group()
    dist.barrier()
    group.set_timeout(timedelta(seconds=3))
    return group


def stall(victim, is_stopped):
    others = dist.new_group([rank for rank in range(4) if rank != victim])
    group, pid = impatient_group(), [os.getpid()]
    dist.broadcast_object_list(pid, victim)
    if dist.get_rank() == victim:
        if is_stopped:
            os.kill(os.getpid(), signal.SIGSTOP)
    else:
        silence = rf"; ranks \[{victim}\] do not answer" if is_stopped else "(?!;)"
        expect_failure(rf"timed out .*: ranks \[{victim}\] have not arrived{silence}", group)
        dist.barrier(others)  # Else the victim could still answer one of them.
        os.kill(pid[0], signal.SIGCONT)
    dist.barrier()
    expect_failure("timed out", group)


@pytest.mark.parametrize(("victim", "is_stopped"), [(2, True), (3, True), (3, False)])
def test_a_stopped_or_late_rank_is_named_on_every_host(hosts, victim, is_stopped):
    run_ranks(4, stall, prepare=hosts(PAIRS), timeout=90, victim=victim, is_stopped=is_stopped)


def lose_the_link(network):
    group = impatient_group()
    if dist.get_rank() == 0:
        threading.Timer(0.5, network.unplug, (1,)).start()
    beyond = "2, 3" if dist.get_rank() < 2 else "0, 1"
    expect_failure(rf"timed out .* ranks \[{beyond}\] do not answer", group, 1 << 22)
    dist.destroy_process_group()


def test_a_cut_link_times_out_on_both_sides(hosts):
    network = hosts(PAIRS)
    run_ranks(4, lose_the_link, prepare=network, timeout=90, network=network)


def disagree():
    rank, odd = dist.get_rank(), dist.get_rank() == 3
    splits = [1, 1 + odd, 1, 1]
    for call, pattern in [
        (lambda group: dist.all_reduce(mine(6 - odd), group=group), "of 5 float32"),
        (lambda group: dist.all_reduce(mine(6 << rank // 2 * 18), group=group), "of 6 float32"),
        (
            lambda group: dist.all_to_all_single(blank(4 + odd), mine(4), splits, group=group),
            "rank 1 is sending 1 .* rank 3 is expecting 2",
        ),
    ]:
        group = dist.new_group()
        with pytest.raises(RuntimeError, match=f"ranks disagree.*{pattern}"):  # noqa: PT012
            call(group)
            torch_pjrt.sync(wait=True)


def test_a_disagreement_reaches_every_host(hosts):
    run_ranks(4, disagree, prepare=hosts(PAIRS), timeout=90)
