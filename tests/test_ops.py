"""Each lowering against the CPU: values, dtypes, strides and gradients, with no fallback."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import compilations, fallbacks, same
from torch.utils._pytree import tree_leaves

EDGES = torch.tensor([0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 30.0, math.inf, -math.inf, math.nan])


def agree(function, *inputs, gradients=True, **tolerances):
    """Shapes among `inputs` stand for random tensors."""
    inputs = [torch.randn(each) if isinstance(each, tuple) else each for each in inputs]
    outcomes = []
    for device in ("xla", "cpu"):
        leaves = [
            each.to(device, copy=True).requires_grad_(gradients and each.is_floating_point())
            for each in inputs
        ]
        results = tree_leaves(function(*leaves))
        if smooth := [result for result in results if result.requires_grad]:
            source = torch.Generator().manual_seed(1)
            weights = [torch.randn(r.shape, generator=source).to(r) for r in smooth]
            torch.autograd.backward(smooth, weights)
        outcomes.append((results, [leaf.grad for leaf in leaves]))
    same(*outcomes, **tolerances)
    assert [r.stride() for r in outcomes[0][0]] == [r.stride() for r in outcomes[1][0]]
    assert fallbacks() == []


LOOSE = {"rtol": 1e-4, "atol": 1e-4}  # For long sums, which are taken in another order.

UNARY = [
    "neg",
    "abs",
    "sign",
    "floor",
    "ceil",
    "round",
    "trunc",
    "reciprocal",
    "sqrt",
    "rsqrt",
    "exp",
    "expm1",
    "log",
    "log1p",
    "log2",
    "log10",
    "sin",
    "cos",
    "tanh",
    "sigmoid",
    "erf",
    "erfinv",
    "relu",
    "isnan",
    "isneginf",
    "isposinf",
    "logical_not",
    "square",
]
BINARY = [
    "add",
    "sub",
    "rsub",
    "mul",
    "div",
    "floor_divide",
    "remainder",
    "fmod",
    "maximum",
    "minimum",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "logical_and",
    "logical_or",
    "logical_xor",
]


@pytest.mark.parametrize("name", UNARY)
def test_unary(name):
    op = getattr(torch, name)
    agree(op, torch.rand(3, 5).t() * 0.8 + 0.1)
    agree(
        lambda *xs: [op(x) for x in xs],
        EDGES,
        EDGES.bfloat16(),
        torch.arange(-3, 4),
        gradients=False,
    )


@pytest.mark.parametrize("name", BINARY)
def test_binary(name):
    op = getattr(torch, name)
    integers = torch.tensor([-7, -2, 1, 3, 8])
    agree(
        lambda edges, i: [
            op(edges[:, None], edges),
            op(edges.double(), edges.flip(0)),
            op(edges.half()[:, None], i),
            op(i[:, None], i.int()),
            op(i.to(torch.uint8), i),
            op(i, torch.tensor(2.5)),
        ],
        EDGES,
        integers,
        gradients=False,
    )


POINTWISE = {
    "alpha": lambda a, b: (torch.add(a, b, alpha=0.3), torch.sub(a, 2, alpha=3), 1 - a / b),
    "powers": lambda a, b: [a.abs() ** e for e in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 2.7, b)] + [2**a],
    "clamp": lambda a, b: (a.clamp(-0.5, 0.5), a.clamp(min=b), a.clamp_max(0.1)),
    "lerp": lambda a, b: (a.lerp(b, 0.2), a.lerp(b, 0.9), a.lerp(b, a.sigmoid())),
    "addc": lambda a, b: (a.addcmul(a, b, value=0.5), a.addcdiv(a, b, value=-2)),
    "select": lambda a, b: (
        torch.where(a > 0, a, b),
        a.masked_fill(b > 0, -3),
        a.tril(1),
        a.triu(),
    ),
    "activations": lambda a, b: [
        *(f(a) for f in (F.gelu, F.silu, F.leaky_relu, F.hardtanh, F.relu6)),
        F.gelu(b, approximate="tanh"),
        F.threshold(a, 0.2, 4),
    ],
    "in_place": lambda a, b: (a * 1).add_(b).mul_(3).div_(b).clamp_(max=2).relu_(),
    "softmax": lambda a, b: (a.softmax(0), a.log_softmax(-1), b.softmax(0), a[0, 0].softmax(0)),
    "movement": lambda a, b: (
        torch.cat([a, b[None].double(), a[:0]]),
        torch.stack([b, b], 1),
        a.flip(0, 1),
        F.pad(a, (1, -2, 0, 2), value=3),
        a.repeat(2, 1),
        a.roll(1, 1),
    ),
    "sums": lambda a, b: (
        a.sum(),
        a.sum(0),
        a.mean((0, 1), True),
        a.sum(dtype=torch.float64),
        a.cumsum(1),
    ),
    "extremes": lambda a, b: (
        a.max(),
        a.amin(0),
        a.max(1),
        a.min(0, True),
        a.argmax(),
        a.argmin(1),
    ),
    "moments": lambda a, b: (a.var(), a.std(0, correction=0), torch.var_mean(a, 1, keepdim=True)),
    "norms": lambda a, b: [
        torch.linalg.vector_norm(a, p, 1) for p in (1, 2, 3, math.inf, -math.inf)
    ],
    "logic": lambda a, b: (
        (a > 0).any(),
        (a > -1).all(1),
        (a > 0).sum(0),
        ~(a > 0) ^ (b > 0) & (a < 1),
    ),
    "products": lambda a, b: (
        a @ a.t(),
        a @ b,
        b @ b,
        F.linear(a, a, b[:4]),
        a[None] @ a.t()[None],
    ),
    "scaled_products": lambda a, b: (
        torch.addmm(b[:4], a, a.t(), beta=0.5, alpha=2),
        torch.baddbmm(b[:4] * math.nan, a[None], a.t()[None], beta=0),
        torch.addmv(b[:4], a, b),
    ),
    "empty": lambda a, b: (a[:0] + 1, a[:0].sum(0), a[:0].t() @ a[:0], a[:0].mean()),
    "mse": lambda a, b: [
        F.mse_loss(a, b.expand(4, 5), reduction=r) for r in ("none", "mean", "sum")
    ],
}


@pytest.mark.parametrize("name", POINTWISE)
def test_family(name):
    agree(POINTWISE[name], (4, 5), (5,), **LOOSE)


def test_nan_wins_and_ties_go_to_the_first():
    x = torch.tensor([[1, math.nan, 3, math.nan], [2, 2, -1, -1], [-math.inf] * 4])
    agree(lambda x: (x.max(1), x.min(1), x.amax(1), x.argmax(), x.prod(1)), x, gradients=False)


def test_conversions_and_out_arguments():
    def convert(x):
        out = torch.empty(0, dtype=torch.float64, device=x.device)
        strided = torch.zeros(5, 2, device=x.device)
        torch.mul(x.int(), 2, out=strided[:, 1])
        dtypes = (torch.bool, torch.uint8, torch.int8, torch.int64, torch.bfloat16, torch.complex64)
        return (
            [x.to(dtype) for dtype in dtypes],
            torch.add(x, x, out=out),
            strided,
            x.bfloat16().float(),
        )

    agree(convert, torch.tensor([-3.7, 0, 0.4, 1.00390625, 100.9]), gradients=False, rtol=0, atol=0)


INDEXING = {
    "embedding": lambda x, i: [
        F.embedding(i, x[0], **options)
        for options in ({}, {"padding_idx": 1}, {"scale_grad_by_freq": True})
    ],
    "index_select": lambda x, i: (x.index_select(1, i[0]), x.index_select(-1, i[0, 0])),
    "gather": lambda x, i: (x[0].gather(1, i), x[0].gather(0, i)),
    "scatter": lambda x, i: (
        x[0].scatter_add(1, i, x[1, :2, :3]),
        x[0].scatter(1, i[:, :1], 7),
        x[0].scatter(0, i[:1], x[1, :1, :3]),
    ),
    "index_add": lambda x, i: (
        x.index_add(1, i[0], x[:, :3], alpha=2),
        x.index_copy(2, i[0, :2], x[..., :2]),
    ),
    "index": lambda x, i: (
        x[i],
        x[:, i, -i],
        x[i, :, i[0]],
        x[..., i[0] - 2],
        x[[0, 2]],
        x[i.cpu()],
    ),
    "index_put": lambda x, i: (
        x.index_put((i[0, :2],), x[0]),
        x.index_put((i, i), x[0, 0], accumulate=True),
        x.index_put((x[..., 0] > 0,), torch.tensor(5.0)),
    ),
}


@pytest.mark.parametrize("name", INDEXING)
def test_indexing(name):
    agree(INDEXING[name], (3, 4, 5), torch.tensor([[2, 1, 1], [0, 1, 2]]))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("shape", [(5,), (6, 5), (2, 5, 3, 2)])
def test_cross_entropy(shape, reduction):
    target = torch.randint(5, shape[:1] + shape[2:] if len(shape) > 1 else ())
    weight = torch.rand(5)
    agree(
        lambda x, t: (
            F.cross_entropy(x, t, reduction=reduction),
            F.cross_entropy(x, t, weight.to(x.device), ignore_index=2, reduction=reduction),
        ),
        shape,
        target,
    )


@pytest.mark.parametrize("batch", [2, 5], ids=["plain", "tuned"])
@pytest.mark.parametrize(
    ("op", "image", "kernel", "options"),
    [
        (F.conv2d, (4, 9, 8), (6, 4, 3, 3), {"padding": 1}),
        (F.conv2d, (4, 9, 8), (6, 2, 3, 2), {"stride": (2, 3), "dilation": (2, 1), "groups": 2}),
        (F.conv2d, (3, 8, 8), (6, 1, 1, 1), {"stride": 2, "padding": 2, "groups": 3}),
        (F.conv1d, (4, 11), (6, 4, 4), {"stride": 3}),
        (F.conv3d, (2, 5, 4, 6), (6, 2, 2, 3, 2), {"padding": (1, 0, 1)}),
        (
            F.conv_transpose2d,
            (4, 5, 4),
            (4, 3, 3, 2),
            {"stride": 2, "output_padding": 1, "groups": 2},
        ),
        (F.conv_transpose1d, (4, 5), (4, 6, 3), {"dilation": 3, "output_padding": 2, "padding": 1}),
    ],
)
def test_convolution(op, image, kernel, options, batch):
    agree(lambda *xs: op(*xs, **options), (batch, *image), kernel, (6,), **LOOSE)


def test_channels_last_convolution_keeps_its_layout():
    image = torch.randn(4, 3, 6, 6).contiguous(memory_format=torch.channels_last)
    agree(lambda x, w: F.max_pool2d(F.conv2d(x, w).relu(), 2), image, (5, 3, 3, 3), **LOOSE)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 2},
        {"kernel_size": 3},
        {"kernel_size": 2, "stride": 1, "padding": 1},
        {"kernel_size": (3, 2), "stride": 2, "padding": 1, "ceil_mode": True},
    ],
)
def test_pooling(options):
    agree(
        lambda x: (
            F.max_pool2d(x.round(), **options, return_indices=True),
            F.max_pool2d(x[0], **options, dilation=2),
            F.avg_pool2d(x, **options),
            F.avg_pool2d(x, **options, count_include_pad=False),
            F.avg_pool2d(x, **options, divisor_override=3),
        ),
        (2, 3, 7, 8),
    )


def test_adaptive_pooling():
    agree(lambda x: [F.adaptive_avg_pool2d(x, size) for size in (1, (3, 4), (9, 2))], (2, 3, 7, 8))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(6, 3), (4, 3, 5, 2), (8, 3, 32, 32)])
def test_batch_norm(shape, training):
    def norm(x, weight, bias):
        mean, variance = torch.full_like(bias, 0.2), torch.full_like(bias, 1.5)
        out = F.batch_norm(x, mean, variance, weight, bias, training, momentum=0.3)
        return out, mean, variance, F.batch_norm(x, None, None, training=True)

    agree(norm, shape, (3,), (3,), **LOOSE)


def test_layer_norm():
    agree(
        lambda x, w, b: (F.layer_norm(x, (4, 5), w, b), F.layer_norm(x.transpose(0, 2), (3,))),
        *((3, 4, 5), (4, 5), (4, 5)),
        **LOOSE,
    )


def test_attention():
    def attend(q, k, v, visible):
        op = F.scaled_dot_product_attention
        return (
            op(q, k, v, is_causal=True),
            op(q.transpose(1, 2).contiguous().transpose(1, 2), k, v, visible, scale=0.3),
            op(q, k[:, :2], v[:, :2], enable_gqa=True),
            op(q[0], k[0], v[0], is_causal=True),
            op(q, k, v, q[0, 0, :, :7]),
        )

    visible = torch.rand(6, 7) > 0.4
    visible[2] = False
    agree(attend, (2, 4, 6, 8), (2, 4, 7, 8), (2, 4, 7, 8), visible, **LOOSE)


def test_factories():
    def make(x):
        like = {"device": x.device}
        return (
            torch.arange(2, 9, 3, **like),
            torch.eye(3, **like),
            torch.full((2,), 7, **like),
            x.new_zeros(2),
        )

    agree(make, (1,))


def test_whole_results_are_exact():
    def compute(x):
        powers = torch.logspace(0, 9, 10, device=x.device)
        return (
            x / 41,
            x.div(41, rounding_mode="trunc"),
            (x[:41] * 0 + 1).mean(),
            (x + 1e10) - 1e10,
            (x / 41).square().sqrt(),
            powers.log10(),
            (2 ** (x[:30] / 41)).log2(),
        )

    agree(compute, torch.arange(200.0) * 41, gradients=False, rtol=0, atol=0)


def test_cross_entropy_of_an_empty_batch():
    agree(F.cross_entropy, (0, 4), torch.zeros(0, dtype=torch.long))


def test_overlap_that_the_cpu_accepts():
    agree(lambda x: (x.masked_fill_(x > 0, x[1]).clone(), x.fill_(x[2])), (6,), gradients=False)


@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize("joined", [False, True])
def test_ctc_loss_takes_new_lengths_without_a_new_program(joined, zero_infinity):
    logits, labels = torch.randn(9, 4, 6), torch.randint(1, 3, (4, 5))

    def loss_and_gradient(device, frames, lengths):
        is_label = torch.arange(5) < torch.tensor(lengths)[:, None]
        targets = labels[is_label] if joined else labels.where(is_label, -100)
        x = logits.to(device, copy=True).requires_grad_()
        arguments = x.log_softmax(2), targets.to(device), frames, lengths
        loss = F.ctc_loss(*arguments, reduction="none", zero_infinity=zero_infinity)
        return loss, torch.autograd.grad(loss, x, torch.arange(4.0, device=device))

    for number, lengths in enumerate(([5, 0, 3, 2], [2, 5, 2, 1], [0, 4, 1, 5])):
        before = compilations()
        frames = [9, 2 + number, 8 - number, number]
        same(*(loss_and_gradient(device, frames, lengths) for device in ("xla", "cpu")))
        assert number == 0 or compilations() == before
    assert not fallbacks()


def test_ctc_loss_refuses_a_label_out_of_range():
    x, targets = torch.zeros(3, 1, 4, device="xla"), torch.tensor([[1, 4]], device="xla")
    with pytest.raises(IndexError, match="ctc_loss"):
        F.ctc_loss(x, targets, [3], [2]).item()
