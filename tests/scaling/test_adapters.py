"""PyTorch/XLA's FSDP and ZeRO, with no process group, follow one CPU process."""

import copy
import functools
import sys

import pytest
import torch
import torch.distributed as dist
from following import STEPS, Block, Model, adamw, check_follows, clip, reference, sgd, train
from support import run_command, same
from support.ranks import on_ranks, run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
from torch_xla.distributed import fsdp
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel as FSDP
from torch_xla.distributed.fsdp import wrap
from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer

BY_BLOCK = functools.partial(wrap.transformer_auto_wrap_policy, transformer_layer_cls={Block})


def with_a_scalar(seed=0):
    model = Model(seed)
    model.gain = nn.Parameter(model.gain[0].detach())
    return model


def wrapped_and_checkpointed(seed=0):
    def wrapper(module, **options):
        return FSDP(fsdp.checkpoint_module(module), **options)

    return FSDP(with_a_scalar(seed), auto_wrap_policy=BY_BLOCK, auto_wrapper_callable=wrapper)


def train_and_save(folder):
    model = wrapped_and_checkpointed()
    assert isinstance(model.blocks[1], FSDP)
    assert isinstance(model.module.module, Model)
    optimizer = sgd(model.parameters())
    options = {"micro_batches": 2, "quiet": model.no_sync, "clip": lambda m: m.clip_grad_norm_(0.2)}
    check_follows(model, optimizer, reference(model=with_a_scalar(), clip=clip), **options)
    before = [p.grad.clone() for p in model.parameters()]
    xm.reduce_gradients(optimizer)
    same([p.grad for p in model.parameters()], before)

    path = folder / f"rank{model.rank}.pth"
    state = {"model": model.state_dict(), "shard_metadata": model.get_shard_metadata()}
    xm.save(state | {"optimizer": optimizer.state_dict()}, path, master_only=False)
    other, saved = wrapped_and_checkpointed(seed=1), torch.load(path)
    other.load_state_dict(saved["model"])
    other_optimizer = sgd(other.parameters())
    other_optimizer.load_state_dict(saved["optimizer"])
    same(list(train(other, other_optimizer, range(2))), list(train(model, optimizer, range(2))))


def test_fsdp_trains_saves_and_consolidates(tmp_path):
    run_ranks(2, train_and_save, backend=None, folder=tmp_path)
    plain = with_a_scalar()
    list(train(plain, sgd(plain.parameters()), range(STEPS), "cpu", clip=clip))
    command = [sys.executable, "-m", f"{fsdp.__name__}.consolidate_sharded_ckpts"]
    run_command([*command, "--ckpt_prefix", tmp_path / "rank"])
    same(torch.load(tmp_path / "rank_consolidated.pth")["model"], plain.state_dict())
    first = torch.load(tmp_path / "rank0.pth")
    with pytest.raises(ValueError, match="expected the shards of 2 ranks, got 1"):
        fsdp.consolidate_sharded_state_dicts([first["model"]], first["shard_metadata"])
    (tmp_path / "rank0.pth").unlink()
    with pytest.raises(ValueError, match=r"each of 2 ranks .* got ranks \[1\]"):
        fsdp.consolidate_sharded_model_checkpoints(tmp_path / "rank")


@on_ranks(2, backend=None)
def test_what_each_policy_wraps():
    def wrapped_by(policy, **options):
        model = FSDP(Model(), auto_wrap_policy=functools.partial(policy, **options))
        return [type(m.module.module).__name__ for m in model.modules() if isinstance(m, FSDP)][1:]

    assert wrapped_by(wrap.size_based_auto_wrap_policy, min_num_params=200) == ["Block"] * 2
    is_norm = {"lambda_fn": lambda module: isinstance(module, nn.LayerNorm)}
    assert wrapped_by(wrap.lambda_auto_wrap_policy, **is_norm) == ["LayerNorm"] * 2
    block = ["Block", "LayerNorm", "Linear", "Linear"]  # The tied layers stay with the root.
    assert wrapped_by(wrap.always_wrap_policy) == ["Sequential", *block, *block]

    layer = FSDP(nn.Linear(4, 4, device="meta"), compute_dtype=torch.bfloat16)
    assert layer(torch.ones(4, device="xla")).dtype == torch.bfloat16
    assert FSDP(nn.Linear(4, 4), sharding_groups=[[0], [1]]).weight.to_local().shape == (4, 4)
    with pytest.raises(ValueError, match="each of 2 ranks once"):
        FSDP(nn.Linear(4, 4), sharding_groups=[[0]])
    mesh = init_device_mesh("xla", (2,))
    assert xs.xla_distribute_tensor(torch.ones(4), mesh, [Shard(0)]).to_local().shape == (2,)
    assert isinstance(xs.xla_distribute_module(nn.Linear(4, 4), mesh).weight, DTensor)


@on_ranks(2, backend=None)
def test_zero_averages_clips_and_resumes():
    def make(seed):
        model = Model(seed).to("xla")
        return model, ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.AdamW, max_norm=0.2, lr=0.05, save_master_weights=True
        )

    model, optimizer = make(0)
    check_follows(model, optimizer, reference(adamw, clip=clip))
    assert optimizer.grad_norm > 0.2
    assert 0 < len(optimizer.base_optimizer.state) < len(list(model.parameters()))
    other, other_optimizer = make(1)
    state = copy.deepcopy(xm._maybe_convert_to_cpu(optimizer.state_dict()))
    other_optimizer.load_state_dict(state)
    same(list(train(other, other_optimizer, range(2))), list(train(model, optimizer, range(2))))
    with pytest.raises(ValueError, match="got that of rank 2 of 4"):
        optimizer.load_state_dict(state | {"shard": (2, 4)})


@on_ranks(2)
def test_zero_steps_half_parameters_in_float32():
    weight = nn.Parameter(torch.zeros(2, dtype=torch.bfloat16, device="xla"))
    optimizer = ZeroRedundancyOptimizer([weight], torch.optim.SGD, grad_clipping=False, lr=2**-11)
    weight.detach().fill_(1)
    optimizer.init_zero()
    for _ in range(8):  # In bfloat16, each of these steps would round to nothing.
        optimizer.zero_grad()
        optimizer.step(lambda: (weight.sum() * 2 * dist.get_rank()).backward())
    assert weight.tolist() == [1 - 2**-8] * 2
