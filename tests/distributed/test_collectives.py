"""Every call of torch.distributed. Those that Dynamo can trace run in both modes."""

import inspect
import math
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from support import address, executions, same, settle
from support.modes import MODES, in_mode
from support.ranks import on_ranks, run_ranks
from support.values import blank, everyone, mine, of
from torch.distributed import ReduceOp

import torch_pjrt

WORLD = 3
both_modes = pytest.mark.parametrize("mode", MODES)


@both_modes
@on_ranks(WORLD)
def test_all_reduce_with_every_op_and_dtype(mode):
    folds = {ReduceOp.SUM: torch.sum, ReduceOp.PRODUCT: torch.prod}
    orders = {ReduceOp.MIN: torch.amin, ReduceOp.MAX: torch.amax}
    bitwise = {
        ReduceOp.BAND: lambda v, _: v[0] & v[1] & v[2],
        ReduceOp.BOR: lambda v, _: v[0] | v[1] | v[2],
        ReduceOp.BXOR: lambda v, _: v[0] ^ v[1] ^ v[2],
    }
    exact = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    cases = [(d, op, f) for d in exact for op, f in (folds | orders | bitwise).items()]
    cases += [
        (d, op, f)
        for d in floats
        for op, f in (folds | orders | {ReduceOp.AVG: torch.mean}).items()
    ]
    values = torch.randint(-9, 9, (WORLD, 50), generator=torch.Generator().manual_seed(0))
    tensors = [values[dist.get_rank()].to(dtype).to("xla") for dtype, _, _ in cases]
    ops = [op for _, op, _ in cases]

    def reduce(tensors):
        for tensor, op in zip(tensors, ops, strict=True):
            dist.all_reduce(tensor, op)

    in_mode(mode, reduce)(tensors)
    same(tensors, [fold(values.to(dtype), 0).to(dtype) for dtype, _, fold in cases])
    assert executions() == 1


@on_ranks(WORLD)
def test_reductions_at_their_edges():
    rank = dist.get_rank()
    half = torch.tensor([[256.0, 1, 1][rank]], dtype=torch.bfloat16).to("xla")
    dist.all_reduce(half)
    assert half.item() == 258  # Each 1 would be lost, were it added in bfloat16.
    for op in (ReduceOp.MIN, ReduceOp.MAX):
        holed = torch.ones(WORLD).index_fill(0, torch.tensor(rank), math.nan).to("xla")
        dist.all_reduce(holed, op)
        assert holed.isnan().all()
    z = torch.complex(of(rank), -of(rank)).to("xla")
    dist.all_reduce(z)
    same(z, torch.complex(everyone().sum(0), -everyone().sum(0)))
    for factor in (0.5, torch.tensor([0.5]).to("xla")):
        x = mine()
        dist.all_reduce(x, dist._make_nccl_premul_sum(factor))
        same(x, everyone().sum(0) / 2)


@both_modes
@on_ranks(WORLD)
def test_empty_scalar_and_strided_tensors(mode):
    def reduce(empty, scalar, table):
        dist.all_reduce(empty)
        dist.all_reduce(scalar)
        dist.broadcast(table[:, 1], 2)
        dist.broadcast(empty, 0)

    empty, scalar, table = blank(0, 3), mine(1)[0].clone(), mine().view(2, 3)
    in_mode(mode, reduce)(empty, scalar, table)
    expected = of(dist.get_rank()).view(2, 3)
    expected[:, 1] = of(2)[1::3]
    same((scalar, table), (everyone(1).sum(), expected))


@on_ranks(WORLD)
def test_ranks_may_hold_a_tensor_in_different_layouts():
    x = mine().view(2, 3)
    x = x.t().contiguous().t() if dist.get_rank() == 1 else x
    dist.all_reduce(x)
    same(x, everyone().sum(0).view(2, 3))


@both_modes
@on_ranks(WORLD)
def test_broadcast_copies_bits(mode):
    sent = torch.tensor([-0.0, math.inf, 1e-42, math.nan])
    x = (sent if dist.get_rank() == 1 else torch.full((4,), math.nan)).to("xla")
    in_mode(mode, lambda x: dist.broadcast(x, 1))(x)
    assert torch.equal(x.cpu().view(torch.int32), sent.view(torch.int32))


@both_modes
@on_ranks(WORLD)
def test_a_chain_of_collectives_is_one_execution(mode):
    def chain(x, parts, joined, share, swapped):
        dist.all_gather(parts, x * 2)
        dist.all_gather_into_tensor(joined, parts[1] + x)
        dist.reduce_scatter_tensor(share, joined, ReduceOp.MAX)
        dist.all_to_all_single(swapped, share)
        return swapped + 1

    arguments = mine(), [blank(6) for _ in range(WORLD)], blank(6 * WORLD), blank(6), blank(6)
    settle()
    result = in_mode(mode, chain)(*arguments)
    assert executions() == 0
    joined, rank = 2 * of(1) + everyone(), dist.get_rank()
    same(result, joined[:, 2 * rank : 2 * rank + 2].flatten() + 1)
    same(arguments[1:4], (list(2 * everyone()), joined.flatten(), joined[rank]))
    assert executions() == 1


@both_modes
@on_ranks(WORLD)
def test_functional_collectives(mode):
    ops, rank = torch.ops._c10d_functional, dist.get_rank()
    name = dist.group.WORLD.group_name

    def call_all(x, a, b, c, joined, share):
        results = [
            ops.all_reduce(x, "avg", name),
            ops.all_reduce_(a, "max", name),
            *ops.all_reduce_coalesced([x, x[:2]], "sum", name),
            *ops.all_reduce_coalesced_([b], "min", name),
            ops.broadcast(x, 1, name),
            ops.broadcast_(c, 2, name),
            ops.all_gather_into_tensor(x, WORLD, name),
            *ops.all_gather_into_tensor_coalesced([x], WORLD, name),
            ops.all_gather_into_tensor_out(x, WORLD, name, out=joined),
            ops.reduce_scatter_tensor(x, "sum", WORLD, name),
            *ops.reduce_scatter_tensor_coalesced([x], "sum", WORLD, name),
            ops.reduce_scatter_tensor_out(x, "sum", WORLD, name, out=share),
            ops.all_to_all_single(x, [rank + 1] * WORLD, [1, 2, 3], name),
        ]
        return [ops.wait_tensor(result) for result in results]

    x, a, b, c, joined, share = mine(), mine(), mine(), mine(), blank(6 * WORLD), blank(2)
    total, flat = everyone().sum(0), everyone().flatten()
    part, swapped = total.chunk(WORLD)[rank], everyone().split([1, 2, 3], 1)[rank].flatten()
    reduced = [total / WORLD, of(2), total, total[:2], of(0), of(1), of(2)]
    same(
        in_mode(mode, call_all)(x, a, b, c, joined, share),
        [*reduced, *[flat] * 3, *[part] * 3, swapped],
    )
    same((x, a, b, c, joined, share), (of(rank), of(2), of(0), of(2), flat, part))


@both_modes
@on_ranks(WORLD)
def test_a_subgroup_involves_only_its_members(mode):
    ends = dist.new_group([0, 2])

    def exchange(x, y):
        dist.all_reduce(x, group=ends)
        dist.broadcast(y, 2, ends)

    if dist.get_rank() != 1:
        x, y = mine(), mine()
        in_mode(mode, exchange)(x, y)
        same((x, y), (of(0) + of(2), of(2)))


@pytest.mark.parametrize("needs_gradient", [False, True])
@both_modes
@on_ranks(WORLD)
def test_a_collective_runs_though_its_result_is_dropped(mode, needs_gradient):
    def drop(x):
        functional.all_reduce(x * 2, "sum", dist.group.WORLD)
        dist.all_reduce(x.detach() * 3)
        return x + 1

    if dist.get_rank() == 0:  # The others do the same in another way.
        in_mode(mode, drop)(mine().requires_grad_(needs_gradient))
        torch_pjrt.sync()
    else:
        for factor in (2, 3):
            x = mine() * factor
            dist.all_reduce(x)
            same(x, factor * everyone().sum(0))


@pytest.mark.parametrize("device", ["xla", "cpu"])
@on_ranks(WORLD)
def test_rooted_and_uneven_forms(device):
    rank = dist.get_rank()

    def own(count=6):
        return of(rank, count).to(device)

    def blanks(*counts):
        return [torch.zeros(count, device=device) for count in counts]

    x, gathered, (share,) = own(), blanks(6, 6, 6) if rank == 1 else None, blanks(6)
    dist.reduce(x, 2)
    dist.gather(own(), gathered, 1)
    dist.scatter(share, gathered[::-1] if gathered else None, 1)
    same((x, share), (everyone().sum(0) if rank == 2 else of(rank), of(2 - rank)))

    if hasattr(dist, "gather_single"):  # From torch 2.14 on.
        (joined,) = blanks(6 * WORLD)
        dist.gather_single(own(), joined if rank == 2 else None, 2)
        if rank == 2:
            same(joined, everyone().flatten())

    uneven = blanks(0, 1, 2)
    dist.all_gather(uneven, own(rank))
    same(uneven, [of(r, r) for r in range(WORLD)])
    (share,) = blanks(rank)
    dist.reduce_scatter(share, [own(count) for count in range(WORLD)])
    same(share, everyone(rank).sum(0))
    received = blanks(*(rank + r for r in range(WORLD)))
    dist.all_to_all(received, [own(rank + r) for r in range(WORLD)])
    same(received, [of(r, rank + r) for r in range(WORLD)])


@on_ranks(WORLD)
def test_coalesced_forms():
    pair, lists = [mine(2), mine(5)], [[blank(2), blank(5)] for _ in range(WORLD)]
    dist.all_gather_coalesced(lists, pair)
    dist.all_reduce_coalesced(pair)
    joined = blank(WORLD * 2)
    with dist._coalescing_manager(device=joined.device):
        dist.all_gather_into_tensor(joined, pair[0])
    same(lists, [[of(r, 2), of(r, 5)] for r in range(WORLD)])
    same((pair[1], joined), (everyone(5).sum(0), everyone(2).sum(0).repeat(WORLD)))


@pytest.mark.parametrize("ranks", [2, 3])
def test_tensors_larger_than_the_rings(ranks):
    run_ranks(ranks, large_collectives)


def large_collectives():
    count = 1_000_003
    x, joined = mine(count), blank(count * dist.get_world_size())
    places = address(x), address(joined)
    dist.all_gather_into_tensor(joined, x + 0)
    dist.all_reduce(x, ReduceOp.AVG)
    same((x, joined), (everyone(count).mean(0), everyone(count).flatten()))
    assert (address(x), address(joined)) == places
    dist.reduce_scatter_tensor(x, joined)
    same(x, mine(count) * dist.get_world_size())


@on_ranks(2)
def test_pieces_of_odd_lengths_arrive_whole_by_either_kind_of_store():
    # Enough rounds that each link tries both kinds several times.
    generator, rank = torch.Generator().manual_seed(0), dist.get_rank()
    for sent in torch.randint(256, (200, 2, 2, 20_011), dtype=torch.uint8, generator=generator):
        received = torch.zeros_like(sent[0]).to("xla")
        dist.all_to_all_single(received, sent[rank].to("xla"))
        assert torch.equal(received.cpu(), sent[:, rank])


@pytest.mark.parametrize("device", ["xla", "cpu"])
@on_ranks(WORLD)
def test_messages_match_by_tag_and_order(device):
    rank = dist.get_rank()
    if rank == 0:
        for value, tag in [(1, 7), (2, 7), (3, 0)]:
            dist.send(torch.full((2,), value, device=device), 2, tag=tag)
    elif rank == 1:
        dist.send(torch.full((2,), 4, device=device), 2, tag=9)
    else:
        boxes = [torch.zeros(2, dtype=torch.int64, device=device) for _ in range(4)]
        assert dist.recv(boxes[3], tag=9) == 1
        dist.recv(boxes[2], 0)
        first, second = (dist.irecv(box, 0, tag=7) for box in boxes[:2])
        second.wait()
        first.wait()
        assert [box[0].item() for box in boxes] == [1, 2, 3, 4]


@pytest.mark.parametrize("receive_first", [False, True])
@on_ranks(WORLD)
def test_a_cut_may_fall_between_a_send_and_its_receive(receive_first):
    rank, count = dist.get_rank(), 2**21
    received = blank(count)
    calls = [
        lambda: dist.isend(mine(count), (rank + 1) % WORLD),
        lambda: dist.irecv(received, (rank - 1) % WORLD),
    ]
    works = []
    for call in calls[::-1] if receive_first else calls:
        works.append(call())
        torch_pjrt.sync(wait=True)
    for work in works:
        work.wait()
    same(received, of((rank - 1) % WORLD, count))


@on_ranks(WORLD)
def test_batched_messages_around_a_ring():
    rank, received = dist.get_rank(), blank(3, 2).t()
    sending = dist.P2POp(dist.isend, mine(), (rank + 1) % WORLD)
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.irecv, received, (rank - 1) % WORLD), sending]
    ):
        work.wait()
    same(received, of((rank - 1) % WORLD).view(2, 3))


@on_ranks(WORLD)
def test_object_collectives():
    rank, everything, one, own = dist.get_rank(), [None] * WORLD, [dist.get_rank()], [None]
    dist.all_gather_object(everything, {"rank": "é" * rank})
    dist.broadcast_object_list(one, 2)
    dist.scatter_object_list(own, everything[::-1], 0)
    gathered = [None] * WORLD if rank == 1 else None
    dist.gather_object(rank, gathered, 1)
    assert (everything, one, own) == (
        [{"rank": "é" * r} for r in range(WORLD)],
        [2],
        [everything[2 - rank]],
    )
    assert gathered in (None, [0, 1, 2])
    if rank == 0:
        dist.send_object_list(["sent"], 1)
    elif rank == 1:
        dist.recv_object_list(own, 0)
        assert own == ["sent"]


@on_ranks(WORLD)
def test_work_objects():
    x = mine()
    work = dist.all_reduce(x, async_op=True)
    assert work.wait()
    assert work.is_completed()
    same(work.get_future().then(lambda done: done.value()[0] + 1).wait(), everyone().sum(0) + 1)


def gradients_of_differentiable_collectives(device):
    rank, results = dist.get_rank(), []
    calls = [
        differentiable.all_reduce,
        lambda x: differentiable.broadcast(x, 1),
        lambda x: differentiable.reduce(x, 1) * (rank == 1),
        lambda x: torch.cat(differentiable.gather(x, 1)),
        lambda x: differentiable.scatter(list(x.chunk(WORLD)), 2),
        lambda x: torch.cat(differentiable.all_gather(x)),
        lambda x: differentiable.all_to_all_single(torch.empty_like(x), x),
        lambda x: differentiable.reduce_scatter(torch.empty_like(x[:2]), list(x.chunk(WORLD))),
    ]
    for call in calls:
        x = of(rank).to(device).requires_grad_()
        result = call(x)
        (result.square() * (rank + 1)).sum().backward()
        results.append((result.tolist(), x.grad.tolist()))
    return results


def test_differentiable_collectives_match_gloo():
    run = gradients_of_differentiable_collectives
    assert run_ranks(WORLD, run, device="xla") == run_ranks(
        WORLD, run, backend="gloo", device="cpu"
    )


@on_ranks(2)
def test_bad_arguments_raise_at_the_call_and_leave_the_group_usable():
    mistakes = {
        "one of ReduceOp's values": lambda: dist.all_reduce(
            mine(), ReduceOp(ReduceOp.RedOpType(9))
        ),
        "BAND is not defined for float32": lambda: dist.all_reduce(mine(), ReduceOp.BAND),
        "2 times 6 elements": lambda: dist.all_gather_into_tensor(blank(7), mine()),
        "one for each rank": lambda: dist.all_gather([blank(6)], mine()),
        "one device and dtype": lambda: dist.reduce_scatter_tensor(blank(3).long(), mine()),
        "cannot split 6 rows": lambda: dist.all_to_all_single(blank(6), mine(), [3, 3], [1, 2]),
        "expanded": lambda: dist.all_reduce(mine(1).expand(3)),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mistake()
    x = mine()
    dist.all_reduce(x)
    same(x, everyone().sum(0))


@on_ranks(2)
def test_a_receive_can_be_polled():
    peer, received = 1 - dist.get_rank(), blank(6)
    with pytest.raises(ValueError, match="expanded"):
        dist.irecv(blank(1).expand(6), peer)
    work = dist.irecv(received, peer)
    assert not work.is_completed()
    with pytest.raises(RuntimeError, match="no message came within 50 ms"):
        work.wait(timedelta(milliseconds=50))
    dist.barrier()
    dist.send(mine(), peer)
    while not work.is_completed():
        time.sleep(0.01)
    same(received, of(peer))


@pytest.mark.skipif(
    "config" not in inspect.signature(dist.all_reduce).parameters, reason="this torch has no config"
)
@on_ranks(WORLD)
def test_a_config_for_another_backend_is_refused():
    x = mine()
    with pytest.raises(ValueError, match=r"allreduce_: .* expected no config, got 'channels'"):
        dist.all_reduce(x, config={"channels": 2})
    dist.all_reduce(x)
    same(x, everyone().sum(0))


@on_ranks(2)
def test_a_large_input_may_be_overwritten_before_a_late_peer_has_read_it():
    count = 1 << 18
    x, joined = mine(count) + 0, blank(2 * count)
    torch_pjrt.sync(wait=True)
    time.sleep(0.2 * dist.get_rank())
    dist.all_gather_into_tensor(joined, x)
    x.neg_()
    same((joined, x), (everyone(count).flatten(), -of(dist.get_rank(), count)))
