"""Stock fully_shard follows one CPU process, a program a step, and holds few layers at once."""

import contextlib
import functools
import os

import pytest
import torch
import torch.distributed as dist
from following import (
    Block,
    Model,
    adamw,
    batch,
    check_follows,
    clip,
    reference,
    sgd,
    sharded,
    tensor_parallel,
    train,
    whole,
)
from support import executions, fallbacks, full_only, same
from support.ranks import on_ranks, run_ranks
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

import torch_pjrt


@contextlib.contextmanager
def without_sync(model):
    model.set_requires_gradient_sync(False)
    yield
    model.set_requires_gradient_sync(True)


@on_ranks(2, backend=None)
def test_with_adamw_clipping_and_accumulation():
    model = sharded(Model(), init_device_mesh("xla", (2,)))
    options = {"clip": clip, "micro_batches": 2}
    check_follows(model, adamw(model.parameters()), reference(adamw, clip=clip), **options)


@full_only
@on_ranks(2)
def test_the_default_mesh_and_both_kinds_of_accumulation():
    for quiet in (False, True):
        model = sharded(Model().to("xla"))
        assert model.gain.device_mesh.device_type == "xla"
        context = functools.partial(without_sync, model) if quiet else None
        check_follows(model, sgd(model.parameters()), reference(), micro_batches=2, quiet=context)


@on_ranks(1)
def test_on_one_rank():
    model = sharded(Model())
    check_follows(model, sgd(model.parameters()), reference())


class InBfloat16(Model):
    def forward(self, tokens):
        if self.gain.dtype == torch.bfloat16:
            return super().forward(tokens)
        weights = {name: value.bfloat16() for name, value in self.named_parameters()}
        return torch.func.functional_call(self, weights, (tokens,))


@on_ranks(2)
def test_mixed_precision():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    model = sharded(InBfloat16(), mp_policy=policy)
    precision = torch.finfo(torch.bfloat16).eps
    check_follows(model, sgd(model.parameters()), reference(model=InBfloat16()), 2 * precision)
    assert model.gain.dtype == model.gain.grad.dtype == torch.float32


@full_only
@on_ranks(4)
def test_meshes_of_two_dimensions():
    mesh = init_device_mesh("xla", (2, 2), mesh_dim_names=("outer", "inner"))
    model = sharded(Model(), mesh)
    check_follows(model, sgd(model.parameters()), reference())
    model = sharded(tensor_parallel(Model(), mesh["inner"]), mesh["outer"])
    check_follows(model, sgd(model.parameters()), reference(), group=mesh.get_group("outer"))


@on_ranks(2)
def test_compiled_and_checkpointed_blocks():
    model = Model()
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    for block in model.blocks:
        block.compile(backend="openxla", fullgraph=True)
    check_follows(sharded(model), sgd(model.parameters()), reference())


@full_only
@on_ranks(2)
def test_compiled_as_a_whole():
    model = torch.compile(sharded(Model()), backend="openxla")
    check_follows(model, sgd(model.parameters()), reference())


def _without_kernels(rank):
    os.environ["TORCH_PJRT_CPU_KERNELS"] = "0"


@on_ranks(2, prepare=_without_kernels)
def test_other_axes_frozen_parameters_and_plain_stablehlo():
    def partly_frozen():
        model = Model()
        model.blocks[0].up.requires_grad_(False)
        return model

    model = sharded(partly_frozen(), shard_placement_fn=lambda p: Shard(p.dim() - 1))
    check_follows(model, sgd(model.parameters()), reference(model=partly_frozen()))


@full_only
@on_ranks(2)
def test_offloading_and_a_prefetch_that_nothing_uses():
    model = sharded(Model(), offload_policy=CPUOffloadPolicy())
    same(list(train(model, sgd(model.parameters()), range(2))), reference()[:2])
    model = sharded(Model())
    model.blocks[0].set_modules_to_backward_prefetch([model.blocks[1]])
    model(batch(0).to("xla")).backward()
    plain = Model()
    plain(batch(0)).backward()
    same([whole(p.grad) for p in model.parameters()], [p.grad for p in plain.parameters()])


@on_ranks(2)
def test_a_model_made_on_the_meta_device_is_initialised_in_shards():
    with torch.device("meta"):
        layer = nn.Linear(64, 64)
    fully_shard(layer).to_empty(device="xla").reset_parameters()
    first, second = whole(layer.weight).cpu().chunk(2)
    assert first.abs().max() <= 1 / 8
    assert first.std() > 0.06
    assert (first != second).all()
    assert fallbacks() == []


def scratch_in_layers(frozen):
    model = nn.Sequential(*(Block(256, 512) for _ in range(12)))
    layer_bytes = sum(p.nbytes for p in model[0].parameters())
    for module in (*model, model):
        fully_shard(module)
    torch_pjrt.sync(wait=True)
    before = torch.xla.memory_allocated()
    torch.xla.reset_peak_memory_stats()
    model.requires_grad_(not frozen)
    x = torch.randn(2, 256).to("xla").requires_grad_()
    model(x).sum().backward()
    dist.barrier()
    kept = torch.xla.memory_allocated() - before
    return (torch.xla.max_memory_allocated() - before - kept) / layer_bytes


@pytest.mark.parametrize("frozen", [False, True])
def test_only_a_few_layers_are_whole_at_once(frozen):
    assert max(run_ranks(2, scratch_in_layers, frozen=frozen)) < 5


@on_ranks(2)
def test_evaluation_between_steps_sees_the_new_weights():
    plain, model = Model(), sharded(Model())
    runs = train(plain, sgd(plain.parameters()), range(2), "cpu")
    on_device = train(model, sgd(model.parameters()), range(2))
    for mode, _, _ in zip((torch.no_grad, torch.inference_mode), runs, on_device, strict=True):
        with mode():
            same(model(batch(9).to("xla")), plain(batch(9)))
        model.reshard()


def test_a_resized_storage_keeps_what_fits_and_frees_the_rest():
    x = torch.arange(1024.0).to("xla")
    x.untyped_storage().resize_(2 * x.nbytes)
    same(x, torch.arange(1024.0))
    x.untyped_storage().resize_(8)
    assert torch.empty(0, device="xla").set_(x.untyped_storage()).tolist() == [0, 1]
    x.untyped_storage().resize_(x.nbytes)
    x.fill_(1)
    torch_pjrt.sync(wait=True)
    before = torch.xla.memory_allocated()
    assert x.untyped_storage().resize_(0).nbytes() == 0
    assert torch.xla.memory_allocated() <= before - x.nbytes
    with pytest.raises(RuntimeError, match="storage"):
        (x + 1).cpu()
    with pytest.raises(RuntimeError, match="at least 0, got -1"):
        x.untyped_storage().resize_(-1)


def test_a_timed_event_waits_for_what_was_recorded():
    start, end = (torch.xla.Event(enable_timing=True) for _ in range(2))
    start.record()
    x = torch.ones(4, device="xla") + 1
    with torch.xla.stream(torch.xla.Stream()):
        torch.xla.current_stream().record_event()
    assert executions() == 0
    end.record()
    assert executions() == 1
    assert start.elapsed_time(end) > 0
    assert x.tolist() == [2] * 4
    with pytest.raises(ValueError, match="enable_timing"):
        start.elapsed_time(torch.xla.Event())
