"""A Llama on four devices follows the CPU, and each device holds its share."""

import functools
import os
import re
import signal
import sys
from contextlib import suppress

import pytest
import torch
import torch.distributed.checkpoint as dcp
from meshes import FOUR, counting, gathers, grid, line, marked, on_four_devices, shard_shape
from support import PRETRAINED, ROOT, abacus, compilations, fallbacks, run_command, same, settle
from support.fresh import run_fresh
from torch import nn

import torch_pjrt
import torch_xla.distributed.spmd as xs
import torch_xla.experimental.distributed_checkpoint as xc
from torch_pjrt.plugins import discovery
from torch_xla.distributed.fsdp.wrap import always_wrap_policy
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

LAYERS, WORDS = 2, 512
MESHES = {"fsdp": (4, 1), "tensor": (1, 4), "both": (2, 2)}


def llama(width=64):
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def divide(model, shape):
    """Megatron's layout over `tensor`, with the sequence divided between the layers."""
    mesh = xs.Mesh(range(torch.xla.device_count()), shape, ("fsdp", "tensor"))
    for name, weight in model.to("xla").named_parameters():
        by_rows = not name.endswith(("o_proj.weight", "down_proj.weight"))
        spec = ("tensor", "fsdp") if by_rows else ("fsdp", "tensor")
        xs.mark_sharding(weight, mesh, spec if weight.dim() == 2 else (None,))
    for name, module in model.named_modules():
        if name.endswith(("norm", "o_proj", "down_proj")):
            spec = ("fsdp", None if name.endswith("norm") else "tensor", None)
            module.register_forward_hook(
                lambda _, __, y, spec=spec: xs.mark_sharding_with_gradients(y, mesh, spec)
            )
    return lambda tokens: marked(tokens, mesh, "fsdp", None)


def make_step(model, send, micro_batches=1, length=24):
    optimizer, source = (
        torch.optim.AdamW(model.parameters(), 3e-3),
        torch.Generator().manual_seed(0),
    )

    def step():
        for index in range(micro_batches):
            tokens = send(torch.randint(WORDS // 8, (8, length), generator=source))
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            if index + 1 < micro_batches:
                torch_pjrt.sync()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def follow_the_cpu(shape):
    model = llama()
    ours, theirs = make_step(model, divide(model, shape)), make_step(llama(), lambda x: x)
    for _ in range(4):
        settle()
        loss, gathered = gathers(ours)
        same(loss, theirs(), rtol=1e-4, atol=1e-4)
    assert (compilations(), fallbacks()) == (0, [])
    found = [re.match(r"(\d+) arrays? of \[(.*?)\]", each).groups() for each in gathered]
    return [(int(count), eval(f"[{dims}]")) for count, dims in found]


@pytest.mark.parametrize("kind", MESHES)
def test_losses_follow_the_cpu_and_little_is_gathered(kind):
    gathered = run_fresh(follow_the_cpu, FOUR, shape=MESHES[kind])
    gathered = [(count, dims) for count, dims in gathered if torch.Size(dims).numel() > 512]
    weights = sum(count for count, dims in gathered if len(dims) <= 2 and 24 not in dims)
    activations = sum(count for count, _ in gathered) - weights
    # FSDP gathers each matrix once in each pass, and the sequence is gathered around each block.
    by_fsdp, by_tensor = 2 * (7 * LAYERS + 1), 4 * LAYERS
    most = {"fsdp": by_fsdp, "tensor": by_tensor, "both": by_fsdp + by_tensor}
    assert 0 < weights <= most[kind], gathered
    assert activations <= (0 if kind == "fsdp" else 6 * LAYERS), gathered


def peak(is_divided, micro_batches):
    model, send = llama(width=256), lambda tokens: tokens.to("xla")
    if is_divided:
        send = lambda tokens: marked(tokens, line(), "fsdp", None)  # noqa: E731
        model = SpmdFullyShardedDataParallel(
            model,
            mesh=line(),
            shard_output=lambda y, mesh: xs.mark_sharding(y.logits, mesh, ("fsdp", None, None)),
        )
    step = make_step(model.to("xla"), send, micro_batches, length=128)
    for _ in range(3):
        step()
    settle()
    return torch.xla.max_memory_allocated()


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_under_fsdp_a_device_holds_about_a_quarter(micro_batches):
    whole = run_fresh(peak, is_divided=False, micro_batches=micro_batches)
    share = run_fresh(peak, FOUR, is_divided=True, micro_batches=micro_batches)
    assert share <= 0.35 * whole


def analyze_for_eight(library):
    discovery.library = functools.partial(
        lambda stock, n: library if n == "CUDA" else stock(n), discovery.library
    )
    model = llama(width=256).bfloat16()
    analysis = torch_pjrt.analyze(make_step(model, divide(model, (4, 2))), target="h100")
    assert "num_partitions=8" in analysis.hlo
    assert "all-gather" in analysis.hlo
    assert "torch_pjrt." not in "".join(re.findall(r'custom_call_target="[^"]*"', analysis.hlo))
    assert analysis.fits


def test_the_step_compiles_for_eight_h100s():
    run_fresh(analyze_for_eight, FOUR | {"CPU_NUM_DEVICES": 8}, library=abacus.cuda_library())


def network():
    return nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 3))


@on_four_devices
def test_the_wrapper_keeps_the_modules_keys():
    plain = network()
    model = SpmdFullyShardedDataParallel(
        network(), mesh=line(), auto_wrap_policy=always_wrap_policy
    )
    assert isinstance(model[0], SpmdFullyShardedDataParallel)
    model.load_state_dict(plain.state_dict())
    assert list(model.state_dict()) == list(plain.state_dict())
    model.load_state_dict({name: p.detach() for name, p in model.named_parameters()})
    same(result := model(counting(8, 6).to("xla")), plain(counting(8, 6)))
    assert [shard_shape(t) for t in (model[0].weight, model[2].weight, result)] == [
        (3, 6),
        (3, 3),
        (2, 3),
    ]
    with pytest.raises(RuntimeError, match="wrapped already"):
        SpmdFullyShardedDataParallel(model, mesh=line())
    with pytest.raises(ValueError, match="fsdp"):
        SpmdFullyShardedDataParallel(network(), mesh=grid())


def trained(folder, resume=None, **options):
    import transformers

    os.environ.pop("LOCAL_RANK")
    data = [dict.fromkeys(("input_ids", "labels"), torch.arange(i, i + 6) % 50) for i in range(48)]
    arguments = transformers.TrainingArguments(
        folder,
        learning_rate=0.01,
        num_train_epochs=1,
        logging_steps=1,
        save_steps=4,
        dataloader_drop_last=True,
        **options,
    )
    trainer = transformers.Trainer(llama(), arguments, train_dataset=data)
    trainer.train(resume)
    if "fsdp" in options:
        assert shard_shape(trainer.model.lm_head.weight) == (WORDS // 4, 64)
    trainer.save_model(folder / "final")
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(folder / "final")
    tokens = data[0]["input_ids"][None]
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return [
        *losses,
        trainer.evaluate(data[:8])["eval_loss"],
        reloaded(tokens, labels=tokens).loss.item(),
    ]


def test_the_trainer_saves_and_resumes(tmp_path):
    expected = run_fresh(trained, folder=tmp_path / "cpu", use_cpu=True)
    config = {"xla": True, "xla_fsdp_v2": True, "xla_fsdp_grad_ckpt": True}
    for resume in (None, str(tmp_path / "checkpoint-4")):
        losses = run_fresh(
            trained, FOUR, folder=tmp_path, resume=resume, fsdp=True, fsdp_config=config
        )
        same(losses, expected, rtol=1e-3, atol=1e-3)


@on_four_devices
def test_checkpoints_change_sharding_and_need_no_sync(tmp_path):
    whole = counting(5, 6)
    saved = {
        "model": {"w": marked(whole, line(), "fsdp", None) * 2},
        "step": 3,
        "b": counting(2).to("xla"),
    }
    dcp.save(saved, checkpoint_id=tmp_path, planner=xc.SPMDSavePlanner(), no_dist=True)
    chunks = dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata["model.w"].chunks
    assert sorted(chunk.sizes[0] for chunk in chunks) == [1, 2, 2]
    for target, planner in [
        (marked(torch.zeros(5, 6), grid(), None, "model"), xc.SPMDLoadPlanner()),
        (torch.zeros(5, 6), None),
    ]:
        state = {"model": {"w": target}, "step": 0, "b": torch.zeros(2, device=target.device)}
        dcp.load(state, checkpoint_id=tmp_path, planner=planner, no_dist=True)
        same(state, {"model": {"w": 2 * whole}, "step": 3, "b": counting(2)})
        assert not target.is_xla or shard_shape(target) == (5, 3)


def training():
    model = SpmdFullyShardedDataParallel(network(), mesh=line())
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)

    def step():
        optimizer.zero_grad()
        model(counting(8, 6).to("xla")).square().sum().backward()
        optimizer.step()

    return model, optimizer, step


@on_four_devices
def test_a_manager_resumes_an_optimizer_that_never_stepped(tmp_path):
    model, optimizer, step = training()
    manager = xc.CheckpointManager(tmp_path, save_interval=2, max_to_keep=2)
    for number in range(1, 8):
        step()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        assert manager.save_async(number, state) == (number % 2 == 0)
    manager.join()
    assert manager.all_steps() == [4, 6]
    for primes in (False, True):
        resumed, its_optimizer, its_step = training()
        if primes:
            xc.prime_optimizer(its_optimizer)
        state = {"model": resumed.state_dict(), "optimizer": its_optimizer.state_dict()}
        manager.restore(6, state)
        its_optimizer.load_state_dict(state["optimizer"])
        its_step()
        same(resumed.state_dict(), model.state_dict())
        assert shard_shape(its_optimizer.state[resumed[0].weight]["exp_avg"]) == (3, 6)
    with pytest.raises(AssertionError, match=r"\[4, 6\], got 2"):
        manager.restore(2, state)

    assert not manager.should_save(9)
    signal.raise_signal(signal.SIGTERM)
    assert [manager.should_save(number) for number in (11, 13)] == [True, False]
    (tmp_path / "file").touch()
    failing = xc.CheckpointManager(tmp_path / "file", 1)
    failing.save_async(1, state)
    with pytest.raises((OSError, dcp.CheckpointException)):
        failing.join()


class Killed(BaseException):
    pass


def test_a_manager_that_is_stopped_at_any_write_leaves_a_whole_checkpoint(tmp_path, monkeypatch):
    def stopping(name, budget):
        stock = getattr(os, name)

        def call(*args, **kwargs):
            budget[0] -= 1
            if budget[0] < 0:
                raise Killed
            return stock(*args, **kwargs)

        return call

    outcomes = []
    for allowed in range(14):
        manager = xc.CheckpointManager(tmp_path / str(allowed), 1, 1, chkpt_on_preemption=False)
        manager.save(1, {"w": torch.zeros(2)})
        with monkeypatch.context() as patches, suppress(Killed, dcp.CheckpointException):
            budget = [allowed]
            for name in ("rename", "remove", "unlink", "rmdir", "mkdir"):
                patches.setattr(os, name, stopping(name, budget))
            manager.save(1, {"w": torch.ones(2)})
        manager.restore(1, state := {"w": torch.empty(2)})
        outcomes.append(state["w"].tolist())
        manager.save(2, state)
        assert manager.all_steps() == [2]
    assert outcomes == sorted(outcomes)
    assert set(map(tuple, outcomes)) == {(0, 0), (1, 1)}


def test_the_example_follows_the_cpu():
    command = [sys.executable, ROOT / "examples/train_spmd.py", "--model", PRETRAINED, "--steps=3"]
    command += ["--text", ROOT / "README.md", "--batch=2", "--context=16"]
    ours, theirs = (
        re.findall(r"loss (\S+)", run_command([*command, f"--device={device}"], FOUR).stdout)
        for device in ("xla", "cpu")
    )
    assert len(theirs) == 3
    same(list(map(float, ours)), list(map(float, theirs)), rtol=2e-3, atol=2e-3)
