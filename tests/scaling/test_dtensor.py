"""DeviceMesh, DTensor, tensor parallelism and ZeRO, all stock."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from following import Model, adamw, check_follows, reference, sgd, tensor_parallel, whole
from support import executions, fallbacks, full_only, same
from support.ranks import on_ranks
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel


@on_ranks(4, backend=None)
def test_a_mesh_has_groups_and_coordinates():
    mesh = init_device_mesh("xla", (2, 2), mesh_dim_names=("rows", "columns"))
    rank = dist.get_rank()
    assert (dist.get_backend(), mesh.device_type) == ("xla", "xla")
    assert tuple(mesh.get_coordinate()) == divmod(rank, 2)
    assert dist.get_process_group_ranks(mesh.get_group("rows")) == [rank % 2, rank % 2 + 2]
    assert mesh._flatten("all").size() == 4
    assert DeviceMesh.from_group(mesh.get_group("rows"), "xla").get_local_rank() == rank // 2
    x = torch.arange(15.0).view(3, 5)
    spread = distribute_tensor(x, mesh, [Shard(0), Shard(1)])
    same(spread.to_local(), x.chunk(2)[rank // 2].chunk(2, 1)[rank % 2])
    same(spread.full_tensor(), x)


@on_ranks(2)
def test_every_placement_becomes_every_other():
    mesh, rank = init_device_mesh("xla", (2,)), dist.get_rank()
    x = torch.arange(15.0).view(3, 5)
    placements = [Replicate(), Shard(0), Shard(1)]
    moved = [
        distribute_tensor(x + rank, mesh, [old], src_data_rank=1).redistribute(mesh, [new])
        for old, new in itertools.product([*placements, Partial()], placements)
    ]
    same([whole(each) for each in moved], [x + 1] * 12)
    own = distribute_tensor(x + rank, mesh, [Shard(0)], src_data_rank=None)
    same(own.to_local(), (x + rank).chunk(2)[rank])
    assert fallbacks() == []


@on_ranks(2)
def test_random_shards_differ_and_replicas_agree():
    mesh = init_device_mesh("xla", (2,))
    dtensor.rand(2, device_mesh=mesh)  # The first compares the ranks' seeds.
    before = executions()
    ones = dtensor.ones(2, 64, device_mesh=mesh, placements=[Shard(0)])
    dropped, replicated = F.dropout(ones), dtensor.randn(64, device_mesh=mesh)
    assert executions() == before
    assert not torch.equal(*whole(dropped).cpu())
    assert torch.equal(
        *whole(dtensor.DTensor.from_local(replicated.to_local()[None], mesh, [Shard(0)])).cpu()
    )


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=full_only)])
@on_ranks(2)
def test_tensor_parallel(compiles):
    alone, _ = dist.new_subgroups(1)
    model = tensor_parallel(Model().to("xla"), init_device_mesh("xla", (2,)))
    if compiles:
        model.compile(backend="openxla", fullgraph=True)
    optimizer = adamw if compiles else sgd
    check_follows(model, optimizer(model.parameters()), reference(optimizer), group=alone)


@on_ranks(2)
def test_parallel_embeddings_sequences_and_loss():
    mesh = init_device_mesh("xla", (2,))

    def layers():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 9))

    tokens, plain = torch.randint(9, (2, 6)), layers()
    plan = {
        "0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "1": SequenceParallel(),
        "2": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
    }
    model = parallelize_module(layers(), mesh, plan)
    F.cross_entropy(plain(tokens).flatten(0, 1), tokens.flatten()).backward()
    with loss_parallel():
        on_device = tokens.to("xla")
        F.cross_entropy(model(on_device).flatten(0, 1), on_device.flatten()).backward()
    same([whole(p.grad) for p in model.parameters()], [p.grad for p in plain.parameters()])
    assert fallbacks() == []


@on_ranks(2)
def test_attention_stays_sharded():
    mesh = init_device_mesh("xla", (2,))
    # The mask, its placement, the heads of the key, and whether the heads can stay apart.
    for mask, placement, groups, stays in [
        (torch.randn(4, 4), Replicate(), 6, True),
        (torch.randn(2, 1, 4, 4), Replicate(), 6, True),
        (torch.randn(1, 6, 4, 4), Replicate(), 6, False),
        (torch.randn(1, 6, 4, 4), Shard(1), 6, True),
        (None, None, 2, True),
        (None, None, 3, False),
    ]:
        plain = [torch.randn(2, heads, 4, 8, requires_grad=True) for heads in (6, groups, groups)]
        spread = [distribute_tensor(x, mesh, [Shard(1)]) for x in plain]
        spread_mask = mask if mask is None else distribute_tensor(mask, mesh, [placement])
        for operands, bias in ((plain, mask), (spread, spread_mask)):
            options = {"is_causal": mask is None, "enable_gqa": groups < 6}
            attended = F.scaled_dot_product_attention(*operands, bias, **options)
            attended.square().sum().backward()
        assert attended.placements[0].is_shard(1) == stays, (groups, attended.placements)
        same([whole(x.grad) for x in spread], [x.grad for x in plain], rtol=1e-4, atol=1e-4)
    assert fallbacks() == []


@on_ranks(2)
def test_zero_redundancy_optimizer():
    for as_views in (False, True):
        model = DistributedDataParallel(Model().to("xla"))
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.AdamW, lr=0.05, parameters_as_bucket_view=as_views
        )
        check_follows(model, optimizer, reference(adamw))
    count = len(list(model.parameters()))
    assert 0 < len(optimizer.optim.state) < count
    optimizer.consolidate_state_dict()
    assert dist.get_rank() != 0 or len(optimizer.state_dict()["state"]) == count
