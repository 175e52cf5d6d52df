"""The patches of torch.distributed. Most scenarios are tests of tests/scaling, which pass there."""

import os
import tempfile

import pytest
import test_fully_shard
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from needed import COVERED, without
from support import same
from support.ranks import run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import torch_xla


def group_with_several_backends():
    assert dist.new_group(backend="cpu:gloo").name() != "undefined"


def mesh_with_groups():
    assert init_device_mesh("xla", (2,)).get_local_rank() == dist.get_rank()


def mesh_that_makes_the_default_group():
    init_device_mesh("xla", (2,))
    assert dist.get_backend() == "xla"


def shards_of_the_second_rank():
    own = torch.full((2,), dist.get_rank())
    spread = distribute_tensor(own, init_device_mesh("xla", (2,)), [Shard(0)], src_data_rank=1)
    assert spread.full_tensor().tolist() == [1, 1]


def dtensors_among_plain_parameters():
    spread = distribute_tensor(torch.ones(2), init_device_mesh("xla", (2,)), [Shard(0)])
    weights = [nn.Parameter(spread), nn.Parameter(torch.ones(2, device="xla"))]
    for each in weights:
        each.grad = torch.ones_like(each)
    torch.optim.SGD(weights, 0.5).step()
    same([weights[0].full_tensor(), weights[1]], [torch.full((2,), 0.5)] * 2)


def compiled_broadcast():
    x = torch.tensor([dist.get_rank()]).to("xla")
    torch.compile(lambda x: dist.broadcast(x, 1), backend="openxla", fullgraph=True)(x)
    assert x.item() == 1


def sparse_embedding_under_ddp():
    table = nn.Embedding(3, 1, sparse=True).to("xla")
    model = DistributedDataParallel(table)
    model(torch.tensor([dist.get_rank()]).to("xla")).sum().backward()
    assert table.weight.grad.flatten().tolist() == [0.5, 0.5, 0]


def saving_thread_keeps_off_the_training_group():
    groups = []
    dcp.state_dict_saver.save = lambda *_, process_group, **__: groups.append(process_group)
    with tempfile.TemporaryDirectory() as folder:
        dcp.state_dict_saver.async_save({"x": torch.ones(1)}, checkpoint_id=folder).result()
    assert dist.get_backend(groups[0]) == "gloo"
    dist.barrier(groups[0])  # Else a rank may leave while its peer is still connecting.


def attention_by_head():
    def refuse(*_):
        raise AssertionError("DTensor searches through a decomposition, which takes minutes")

    torch.distributed.tensor._decompositions.DecompShardingStrategy.propagate_strategy = refuse
    x = distribute_tensor(torch.randn(1, 2, 4, 8), init_device_mesh("xla", (2,)), [Shard(1)])
    attended = nn.functional.scaled_dot_product_attention(x.requires_grad_(), x, x)
    assert attended.placements == torch.autograd.grad(attended, x, x)[0].placements == (Shard(1),)


def sharding_without_a_mesh():
    layer = torch.distributed.fsdp.fully_shard(nn.Linear(2, 2))
    assert layer.weight.device.type == "xla"


def few_layers_are_whole():
    assert test_fully_shard.scratch_in_layers(frozen=False) < 3
    assert test_fully_shard.scratch_in_layers(frozen=True) < 3


def few_layers_are_whole_in_another_schedule():
    """XLA's default scheduler happens to leave this model's gathers late."""
    os.environ["XLA_FLAGS"] = "--xla_cpu_enable_concurrency_optimized_scheduler=false"
    assert test_fully_shard.scratch_in_layers(frozen=True) < 5


def batch_norm_over_ranks():
    norm = nn.SyncBatchNorm(1, momentum=1).to("xla")
    norm(torch.full((2, 1), 2.0 * dist.get_rank()).to("xla"))
    assert norm.running_mean.item() == 1


def group_on_a_device():
    dist.destroy_process_group()
    dist.init_process_group(init_method="xla://", device_id=torch.device("xla", 0))
    assert dist.get_backend() == "xla"


def ddp_as_one_program():
    model = DistributedDataParallel(nn.Linear(2, 1).to("xla"))
    step = torch_xla.compile(lambda batch: model(batch).sum().backward(), full_graph=True)
    for _ in range(3):
        step(torch.full((1, 2), float(dist.get_rank())).to("xla"))
    same(model.module.weight.grad, torch.full((1, 2), 1.5))


SCENARIOS = {
    "let_ddp_order_its_buckets": ddp_as_one_program,
    "take_an_xla_device_id": group_on_a_device,
    "synchronize_batch_norm": batch_norm_over_ranks,
    "keep_a_default_backend": group_with_several_backends,
    "give_meshes_their_groups": mesh_with_groups,
    "let_a_mesh_make_the_default_group": mesh_that_makes_the_default_group,
    "distribute_as_on_other_devices": shards_of_the_second_rank,
    "step_dtensors_apart": dtensors_among_plain_parameters,
    "trace_broadcast": compiled_broadcast,
    "reduce_sparse_embeddings_densely": sparse_embedding_under_ddp,
    "save_asynchronously_over_gloo": saving_thread_keeps_off_the_training_group,
    "shard_onto_the_groups_device": sharding_without_a_mesh,
    "shard_attention": attention_by_head,
    "gather_once_the_inputs_exist": few_layers_are_whole,
    "gather_once_the_gradient_exists": few_layers_are_whole_in_another_schedule,
    "finish_each_reduction_at_once": few_layers_are_whole,
    "drop_the_event_of_a_gather": (
        test_fully_shard.test_offloading_and_a_prefetch_that_nothing_uses.body
    ),
}
COVERED.update(SCENARIOS)


def use_long_stages(_rank):
    """As on accelerators, where no boundary between stages paces the collectives."""
    os.environ["TORCH_PJRT_STAGE_OPS"] = "2048"


def run_with(name):
    SCENARIOS[name]()


def fail_without(name):
    with without(name), pytest.raises(Exception):  # noqa: B017, PT011
        SCENARIOS[name]()


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_patch_is_needed(name):
    backend = None if SCENARIOS[name] is mesh_that_makes_the_default_group else "xla"
    for run in (run_with, fail_without):
        run_ranks(2, run, backend=backend, prepare=use_long_stages, timeout=60, name=name)
