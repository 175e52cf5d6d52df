"""Kernels, custom ops, composites and the other small parts of PyTorch/XLA."""

import types

import pytest
import torch
from support import executions, fallbacks, same, settle
from support.fresh import in_fresh_process
from torch import nn
from torch.nn import functional as F

import torch_xla
import torch_xla.core.xla_builder as xb
import torch_xla.core.xla_model as xm
from torch_xla import stablehlo
from torch_xla.core import xla_op_registry
from torch_xla.experimental import assume_pure, callback, custom_kernel, xla_quantized_matmul
from torch_xla.experimental.mark_pattern_utils import StableHLOCompositeBuilder
from torch_xla.experimental.stablehlo_custom_call import stablehlo_custom_call
from torch_xla.utils import utils as xu


def on_xla(*tensors):
    return [t.detach().to("xla").requires_grad_(t.requires_grad) for t in tensors]


def with_gradients(result, inputs):
    return result, torch.autograd.grad(result.sin().sum(), inputs)


@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention(causal):
    q, k, v, bias = inputs = [torch.randn(2, 2, 6, 6, requires_grad=True) for _ in range(4)]
    ids = torch.tensor([[0, 0, 1, 1, 1, 2], [0] * 6])
    visible = torch.ones(6, 6).tril(0 if causal else 6).bool()
    ours, own_ids = on_xla(*inputs), ids.to("xla")
    scores = (q @ k.mT).masked_fill(~visible, -torch.inf)
    same(custom_kernel.flash_attention(*ours[:3], causal), scores.softmax(-1) @ v)
    scores = ((scores + bias) / 4).masked_fill(
        ids[:, None, :, None] != ids[:, None, None], -torch.inf
    )
    result = custom_kernel.flash_attention(*ours[:3], causal, own_ids, own_ids, 0.25, ab=ours[3])
    same(with_gradients(result, ours), with_gradients(scores.softmax(-1) @ v, inputs))


@pytest.mark.parametrize("sizes", [[4, 4, 3], [0, 11, 0], [1, 1, 9], [2, 0, 5]])
def test_grouped_products_read_no_size(sizes):
    lhs, rhs = inputs = [torch.randn(s, requires_grad=True) for s in [(11, 4), (3, 4, 5)]]
    *groups, rest = lhs.split([*sizes, 11 - sum(sizes)])
    expected = torch.cat([*map(torch.mm, groups, rhs), torch.zeros(len(rest), 5)])
    *ours, own_sizes = on_xla(lhs, rhs, torch.tensor(sizes, dtype=torch.int32))
    settle()
    result, gradients = with_gradients(torch.ops.xla.gmm(*ours, own_sizes), ours)
    by_hand = custom_kernel.gmm_backward(result.cos(), *ours, own_sizes)
    same((result, gradients, by_hand), (*with_gradients(expected, inputs), gradients))
    assert (executions(), fallbacks()) == (1, [])


def test_quantized_products():
    x, w = torch.randn(3, 8), torch.randint(-8, 8, (5, 8), dtype=torch.int8)
    scale, zero = torch.rand(5), torch.rand(5)
    expected = F.linear(x, w * scale[:, None] - zero[:, None])
    same(torch.ops.xla.quantized_matmul(*on_xla(x, w, scale, zero)), expected)
    rounded = torch.ops.xla.quantized_matmul(*on_xla(x, w, scale, zero), quantize_activation=True)
    same(rounded, expected, rtol=0, atol=8 * 9 * x.abs().max().item() / 254)
    layer = xla_quantized_matmul.XlaQuantizedLinear(8, 5, block_size=4)
    layer.load_quantized_weight(w.T.reshape(2, 4, 5), scale.expand(2, 5), zero.expand(2, 5))
    same(layer.to("xla")(x.to("xla")), expected)
    with pytest.raises(AssertionError, match=r"scale of shape \[5\], got \[4\]"):
        torch.ops.xla.quantized_matmul(x, w, scale[:4])


class Marked(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, y):
        outer = StableHLOCompositeBuilder("test.block", {"eps": 0.5, "axes": [1, 2], "note": 'a"é'})
        x, y = outer.mark_inputs(x.cos(), y)
        inner = StableHLOCompositeBuilder("test.softmax", {"stable": True})
        z = inner.mark_outputs(inner.mark_inputs(self.linear(x)).softmax(-1))
        z, total = outer.mark_outputs(z * y, y.sum())
        return z + total


def test_marked_patterns_are_composites_in_exports():
    model, inputs = Marked(), (torch.randn(2, 4), torch.randn(2, 4))
    exported = stablehlo.exported_program_to_stablehlo(torch.export.export(model, inputs))
    text = exported.get_stablehlo_text()
    assert text.count("stablehlo.composite") == 2
    assert all(word in text for word in ("test.block", "test.softmax", '"stable" = true'))
    assert "exponential" not in text.partition("@main(")[2].partition("func.func")[0]
    expected = model(*inputs)
    same(exported(*inputs), expected)
    assert exported.get_stablehlo_bytecode()
    same(model.to("xla")(*on_xla(*inputs)), expected)
    with pytest.raises(ValueError, match="attributes"):
        StableHLOCompositeBuilder("test.bad", {"mixed": [1, 2.0]})


def test_a_custom_call():
    x = torch.randn(2, 8)
    values, _ = stablehlo_custom_call(on_xla(x), "TopK", [(2, 3)] * 2, [torch.float32, torch.int32])
    same(values, x.topk(3).values)
    with pytest.raises(RuntimeError, match="no_such_target"):
        stablehlo_custom_call(on_xla(x), "no_such_target", [(1,)], [torch.float32]).cpu()


def test_ops_built_with_the_builder():
    def build(x, index, factor):
        scalar = x.shape().as_scalar()
        add, larger = (
            xb.create_computation("f", f, [scalar] * 2) for f in (xb.Op.__add__, xb.Op.max)
        )
        zero = x.scalar_like(0)
        looped = xb.Op.mkwhile(
            (index, x), lambda i, v: i > i.zeros_like(), lambda i, v: (i - i.ones_like(), v * v)
        )
        chosen = (index > index.zeros_like()).mkconditional((x,), lambda v: v.exp(), lambda v: -v)
        return xb.Op.tuple(
            [
                (x * x.scalar_like(factor)).transpose([1, 0]).slice_in_dim(1, 4, 0, 2),
                x.reduce(zero, add, [1]),
                x.reduce_window(x.scalar_like(-torch.inf), larger, [1, 2], [1, 2], "same"),
                x.pad(zero, [(1, 0, 0), (0, -1, 1)]),
                x.dynamic_slice([index, index], [2, 2]),
                xb.Op.iota(x.builder(), x.shape(), 1) + x.cast(xb.Type.S32).cast(xb.Type.F32),
                looped.get_tuple_element(1),
                chosen,
            ]
        )

    op, x = xla_op_registry.register("many", build), torch.randn(3, 5)
    padded = torch.zeros(4, 9)
    padded[1:, ::2] = x
    expected = [
        (3 * x).T[1:4:2],
        x.sum(1),
        F.max_pool1d(x, 2, ceil_mode=True),
        padded[:, :-1],
        x[1:3, 2:4],
        torch.arange(5) + x.trunc(),
        x**4,
        x.exp(),
    ]
    given = on_xla(x, torch.tensor(2))
    settle()
    same(op(*given, factor=3), expected)
    assert executions() == 1
    square = xb.create_computation("square", lambda a: a @ a, [xb.mkshape(xb.Type.F32, (2, 2))])
    assert "dot_general" in xb.get_computation_hlo(square)


@in_fresh_process()
def test_call_jax():
    import jax

    traces = []

    def function(pair, power):
        traces.append(power)
        return {
            "sum": jax.nn.softmax(pair[0]) + pair[1] ** power,
            "order": jax.numpy.argsort(pair[0]),
        }

    for _ in range(2):
        a, b = torch.randn(4), torch.arange(4)
        result = xb.call_jax(function, (on_xla(a, b),), {"power": 2})
        same(result, {"order": a.argsort().int(), "sum": a.softmax(0) + b**2})
    assert traces == [2]


def test_pure_functions_and_callbacks():
    x = torch.ones(64, device="xla")
    drop = assume_pure.assume_pure(F.dropout, add_rng_seed_argument=True)
    assert torch.equal(drop(x, rng_seed=1), drop(x, rng_seed=1))
    assert not torch.equal(drop(x, rng_seed=1), drop(x, rng_seed=2))
    same(assume_pure.PureModule(nn.Tanh())(x), torch.ones(64).tanh())
    settle()
    assert callback.on_ready_event(x * 2).wait(60)
    assert executions() == 1


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_has_the_cpus_bits(dtype):
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    wide = torch.cat([every.float(), torch.randn(999) * 10.0 ** torch.randint(-7, 7, (999,))])
    same(every.to("xla").view(16, 16).T.float(), every.view(16, 16).T.float(), rtol=0, atol=0)
    same(wide.to("xla").to(dtype).cpu().float(), wide.to(dtype).float(), rtol=0, atol=0)
    assert fallbacks() == []


def test_waiting_covers_a_compiled_call():
    square, x = torch.compile(lambda m: m @ m, backend="openxla"), torch.ones(4, 4).to("xla")
    settle()
    result = square(x)
    xm.wait_device_ops()
    assert executions() == 1
    pending = result + 1
    xm.wait_device_ops()
    assert executions() == 1
    same(pending, torch.full((4, 4), 5.0))


def test_a_limit_on_graphs_belongs_to_the_function():
    def halve(tensor):
        return tensor / 2

    torch_xla.compile(halve, max_different_graphs=1)(torch.ones(2).to("xla"))
    with pytest.raises(RuntimeError, match="max_different_graphs=1"):
        torch_xla.compile(halve, max_different_graphs=1)(torch.ones(3).to("xla"))


def test_small_helpers():
    seen = []
    xu.for_each_instance(
        {1: [2, types.SimpleNamespace(a=3)]}, lambda v: type(v) is int, seen.append
    )
    assert sorted(seen) == [1, 2, 3]
    batches = xu.FnDataGenerator(torch.neg, 4, torch.randn, dims=[2], count=3)
    assert [(x.shape, torch.equal(x, -y)) for x, y in batches] == [((4, 2), True)] * 3
    arena = xm.ToXlaTensorArena(lambda tensors: [t.to("xla") for t in tensors], torch.is_tensor)
    assert arena.transform({"a": [torch.ones(1), 2]})["a"][0].is_xla
    assert xu.parallel_work(2, pow, [2, 3], [2, 2]) == [4, 9]
