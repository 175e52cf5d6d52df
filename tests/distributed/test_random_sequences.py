"""Random collectives on views and subgroups, while each rank cuts wherever it likes."""

import random

import pytest
import torch
import torch.distributed as dist
from support import bits
from support.ranks import run_ranks

import torch_pjrt

WORLD = 3
VIEWS = [lambda t: t[1], lambda t: t[:, 2], lambda t: t[::3, ::2].t()[:, :2], lambda t: t[4:, 3:]]


def call(kind, x, group, root, op):
    """`x` has six elements. Gloo needs contiguous tensors, so on the CPU it goes through a copy."""
    work, size = x.contiguous() if x.is_cpu else x, group.size()
    flat = x.flatten().clone()
    if kind == "all_reduce":
        dist.all_reduce(work, op, group)
    elif kind == "broadcast":
        dist.broadcast(work, root, group)
    elif kind == "all_gather":
        parts = [torch.empty_like(flat) for _ in range(size)]
        dist.all_gather(parts, flat, group)
        work = (parts[0] - parts[-1]).view(x.shape)
    elif kind == "reduce_scatter":
        share = flat.new_empty(6 // size)
        dist.reduce_scatter_tensor(share, flat, op, group)
        work = share.repeat(size).view(x.shape)
    elif kind == "all_to_all":
        work = torch.empty_like(flat)
        dist.all_to_all_single(work, flat, group=group)
        work = work.view(x.shape)
    elif dist.get_rank() == root:
        for peer in set(dist.get_process_group_ranks(group)) - {root}:
            dist.send(flat, peer, group)
    else:
        dist.recv(flat, root, group)
        work = flat.view(x.shape)
    x.copy_(work)


def run_sequence(device, seed, timing_seed, whole_numbers=True):
    rank = dist.get_rank()
    shared, own = random.Random(seed), random.Random(timing_seed * 10 + rank)
    memberships = [[0, 1, 2], [0, 2], [1, 2], [0, 1, 2]]
    groups = [(members, dist.new_group(members)) for members in memberships]
    source = {"generator": torch.Generator().manual_seed(seed * 10 + rank)}
    tables = [
        (torch.randint(9, (6, 6), **source) if whole_numbers else torch.randn(6, 6, **source)).to(
            device
        )
        for _ in range(3)
    ]
    for _ in range(50):
        kind = shared.choice(
            ["all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "send"]
        )
        members, group = shared.choice(groups)
        x, root = shared.choice(VIEWS)(shared.choice(tables)), shared.choice(members)
        op = shared.choice([dist.ReduceOp.SUM, dist.ReduceOp.MAX])
        dropper = shared.randrange(3 * WORLD)
        if rank in members:
            call(kind, x.clone() if dropper == rank else x, group, root, op)
        if (chance := own.random()) < 0.1:
            own.choice(tables).sum().item()
        elif chance < 0.2:
            torch_pjrt.sync(wait=chance < 0.15)
    total = torch.randn(30_000, **source).to(device)
    dist.all_reduce(total)
    return [bits(table).tolist() for table in tables], bits(total).tolist()


@pytest.mark.parametrize("seed", range(3))
def test_random_sequences_match_gloo(seed):
    ours = run_ranks(WORLD, run_sequence, device="xla", seed=seed, timing_seed=seed)
    gloos = run_ranks(WORLD, run_sequence, backend="gloo", device="cpu", seed=seed, timing_seed=0)
    assert [tables for tables, _ in ours] == [tables for tables, _ in gloos]


def test_floats_are_bit_identical_on_all_ranks_and_in_every_run():
    runs = [
        run_ranks(
            WORLD, run_sequence, device="xla", seed=9, timing_seed=timing, whole_numbers=False
        )
        for timing in range(2)
    ]
    assert runs[0] == runs[1]
    assert all(total == runs[0][0][1] for _, total in runs[0])
