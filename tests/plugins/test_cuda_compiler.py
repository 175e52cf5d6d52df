"""XLA's real compiler for an H100, which needs no GPU. No value here was computed on one."""

import copy
import re
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import PRETRAINED, ROOT, abacus, ranks, run_command, same
from support.fresh import run_fresh
from support.ranks import run_ranks
from support.values import blank, everyone, mine
from torch import nn

import torch_pjrt
from torch_pjrt.debug import analysis, kernels
from torch_pjrt.plugins import discovery


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    library, stock = abacus.cuda_library(), discovery.library
    monkeypatch.setattr(
        discovery, "library", lambda name: library if name == "CUDA" else stock(name)
    )


def test_an_analyzed_step_changes_nothing():
    model = nn.Sequential(nn.Linear(512, 2048), nn.Dropout(), nn.BatchNorm1d(2048)).to("xla")
    twin, batch = copy.deepcopy(model), torch.randn(64, 512).to("xla")
    optimizers = {each: torch.optim.Adam(each.parameters()) for each in (model, twin)}

    def step(network):
        optimizers[network].zero_grad()
        network(batch).square().mean().backward()
        optimizers[network].step()

    for target in ("a100", "H200"):
        torch.manual_seed(0)
        found = torch_pjrt.analyze(step, model, target=target)
        # The weight, its gradient and Adam's two moments.
        assert 4 * 4 * 512 * 2048 < found.peak_memory < 6 * 4 * 512 * 2048
        assert found.fits
        assert found.kernels
        assert ("ENTRY" in found.hlo, "f64" in found.hlo) == (True, False)
        step(model)
        torch.manual_seed(0)
        step(twin)
        same(model.state_dict(), twin.state_dict())


def test_analyze_says_what_does_not_fit_and_what_it_cannot_do():
    x = torch.ones(2**16, device="xla")
    found = torch_pjrt.analyze(lambda: [x[:, None] * x + each for each in range(6)])
    assert "On an H100 the step does not fit" in str(found)
    with pytest.raises(ValueError, match=r"expected a target among .*'h100'.* got 'z80'"):
        torch_pjrt.analyze(x.neg_, target="z80")
    with pytest.raises(RuntimeError, match="the host read a tensor"):
        torch_pjrt.analyze(lambda: x.neg_().sum().item())
    with pytest.raises(ValueError, match="no result"):
        torch_pjrt.analyze(lambda: None)
    assert x.sum().item() == 2**16


def test_half_types_stay_half_and_sorts_reach_cub():
    x, images = torch.ones(2**20, device="xla"), torch.ones(8, 16, 32, 32, device="xla")
    convolution = nn.Conv2d(16, 16, 3).to("xla")

    def step():
        with torch.autocast("xla", torch.bfloat16):
            return torch.autograd.grad(convolution(images).sum(), convolution.weight), x.sort()

    hlo = torch_pjrt.analyze(step).hlo
    assert set(re.findall(r"= \((\w+)\[.*__cudnn\$conv", hlo)) == {"bf16"}
    assert re.search("custom_call_target=.*cub", hlo)


LAYERS, WIDTH, HEADS, BATCH, LENGTH, WORDS = 4, 768, 12, 8, 1024, 50304


def decoder_loss(ops, weights, tokens):
    """One definition for PyTorch and JAX. Weights are float32, and products bfloat16."""
    x = weights["embedding"][tokens]
    for layer in range(LAYERS):

        def dense(y, name, layer=layer):
            return ops.linear(y, weights[f"{name} {layer}"], weights[f"{name} bias {layer}"])

        mixed = dense(ops.norm(x), "qkv").reshape(BATCH, LENGTH, 3, HEADS, -1)
        x = x + dense(ops.attend(*(mixed[:, :, i] for i in range(3))).reshape(x.shape), "out")
        x = x + dense(ops.gelu(dense(ops.norm(x), "up")), "down")
    return ops.loss(ops.linear(ops.norm(x), weights["head"], None), tokens)


def decoder_shapes():
    shapes = {"embedding": (WORDS, WIDTH), "head": (WORDS, WIDTH)}
    for layer in range(LAYERS):
        for name, (wide, deep) in {
            "qkv": (3, 1),
            "out": (1, 1),
            "up": (4, 1),
            "down": (1, 4),
        }.items():
            shapes[f"{name} {layer}"] = (wide * WIDTH, deep * WIDTH)
            shapes[f"{name} bias {layer}"] = (wide * WIDTH,)
    return shapes


class InTorch:
    linear, gelu = staticmethod(F.linear), staticmethod(F.gelu)

    def norm(self, x):
        return F.layer_norm(x, [WIDTH])

    def attend(self, *given):
        heads_first = (each.transpose(1, 2) for each in given)
        return F.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)

    def loss(self, logits, tokens):
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def decoder_step_in_jax():
    import jax
    import jax.numpy as jnp

    class InJax:
        def linear(self, x, weight, bias):
            product = x.astype(jnp.bfloat16) @ weight.astype(jnp.bfloat16).T
            return product if bias is None else product + bias.astype(jnp.bfloat16)

        def gelu(self, x):
            return jax.nn.gelu(x, approximate=False)

        def norm(self, x):
            return jax.nn.standardize(x)

        def attend(self, *given):
            return jax.nn.dot_product_attention(*given, is_causal=True)

        def loss(self, logits, tokens):
            logs = jax.nn.log_softmax(logits.astype(jnp.float32))
            return -jnp.take_along_axis(logs, tokens[..., None], -1).mean()

    def step(weights, first, second, tokens, count):
        loss, grads = jax.value_and_grad(decoder_loss, 1)(InJax(), weights, tokens)
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, grads)
        second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, grads)

        def updated(w, m, v):
            return w - 1e-3 * (
                m / (1 - 0.9**count) / (jnp.sqrt(v / (1 - 0.999**count)) + 1e-8) + 0.01 * w
            )

        return jax.tree.map(updated, weights, first, second), first, second, loss

    arrays = {
        name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in decoder_shapes().items()
    }
    given = *[arrays] * 3, jax.ShapeDtypeStruct((BATCH, LENGTH), jnp.int32), 1.0
    return (
        jax.jit(step, donate_argnums=(0, 1, 2))
        .trace(*given)
        .lower(lowering_platforms=("cuda",))
        .as_text()
    )


def test_a_large_decoder_takes_no_more_memory_or_traffic_than_in_jax():
    weights = {
        name: torch.zeros(shape).to("xla").requires_grad_()
        for name, shape in decoder_shapes().items()
    }
    optimizer = torch.optim.AdamW(weights.values())
    for each in weights.values():
        each.grad = torch.zeros_like(each)
    optimizer.step()
    tokens = torch.zeros(BATCH, LENGTH, dtype=torch.long).to("xla")

    def step():
        optimizer.zero_grad()
        with torch.autocast("xla", torch.bfloat16):
            loss = decoder_loss(InTorch(), weights, tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    ours = torch_pjrt.analyze(step)
    assert matmul_operand_types(ours.hlo) == {"bf16"}
    assert not re.search(rf"\[({BATCH},{HEADS}|{BATCH * HEADS}),{LENGTH},{LENGTH}\]", ours.hlo)
    scratch, hlo = analysis.AbsentGpus("h100").compile(run_fresh(decoder_step_in_jax))
    traffic = sum(kernel.bytes * kernel.launches for kernel in kernels.kernels_in(hlo))
    print(ours, f"JAX: {scratch >> 20:,} MiB of scratch, and {traffic >> 20:,} of traffic.")
    assert ours.scratch_memory <= scratch
    assert ours.traffic <= traffic


def matmul_operand_types(hlo):
    types = {}
    for name, shape in re.findall(r"(%\S+) = (.*?) [a-z][\w-]*\(", hlo):
        for index, dtype in enumerate(re.findall(r"(\w+)\[", shape)):
            types[f"{name}#{index}" if shape.startswith("(") else name] = dtype
    pairs = re.findall(r" dot\((%\S+), (%\S+)\)", hlo)
    pairs += re.findall(r" custom-call\((%\S+), (%[\w.#-]+).*__cublas", hlo)
    return {types[name] for pair in pairs for name in pair}


def test_a_pretrained_encoder_with_dropout_compiles():
    from transformers import AutoModel

    model = AutoModel.from_pretrained(PRETRAINED).to("xla").train()
    tokens = torch.ones(64, 512, dtype=torch.long).to("xla")

    def step():
        with torch.autocast("xla", torch.bfloat16):
            model(tokens, attention_mask=tokens).pooler_output.sum().backward()

    hlo = torch_pjrt.analyze(step).hlo
    assert matmul_operand_types(hlo) == {"bf16"}
    assert "f64" not in hlo
    assert ",512,512]" not in hlo.replace("[64,1,512,512]", "").replace("[64,512,512]", "")


def call_every_collective():
    rank = dist.get_rank()
    for dtype in (torch.float32, torch.bfloat16):
        x, total, root = (mine(8).to(dtype) for _ in range(3))
        joined, share, swapped = (blank(count).to(dtype) for count in (64, 1, 8))
        dist.all_reduce(total)
        dist.broadcast(root, 3)
        dist.all_gather_into_tensor(joined, x)
        dist.reduce_scatter_tensor(share, x)
        dist.all_to_all_single(swapped, x)
        rows = everyone(8).to(dtype)
        same((root, joined, swapped), (rows[3], rows.flatten(), rows[:, rank]))
        same((total, share), (rows.sum(0), rows.sum(0)[rank : rank + 1]))
    return abacus.logged("cuda")


def test_collectives_compile_for_eight_gpus(use, monkeypatch):
    use(**abacus.as_h100({}), ABACUS_DEVICES="8")
    monkeypatch.setattr(ranks, "as_threads", True)
    assert set(run_ranks(8, call_every_collective)[0]) == {"accepted"}


def test_a_share_of_the_op_tests_compiles():
    chosen = ROOT / "tests/conformance/test_op_db.py", "-k", "test_samples and bfloat16"
    command = [sys.executable, "-m", "support.abacus", "-q", "-p", "no:cacheprovider", *chosen]
    done = run_command(command, {"PYTHONPATH": str(ROOT / "tests"), "TORCH_PJRT_TEST_FULL": "0"})
    assert "and refused 0." in done.stdout
