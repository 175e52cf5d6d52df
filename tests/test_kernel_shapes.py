"""The tuned kernels at odd sizes and in every layout, against the CPU in float64."""

import copy
import itertools
import random
import sys

import pytest
import torch
import torch.nn.functional as F
from support import bits, fallbacks, run_command, run_python, same
from torch import nn

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])


def near(actual, expected, dtype):
    """Within a few roundings of the largest element."""
    assert actual.dtype == dtype
    limit = (2e-6 + torch.finfo(dtype).eps) * expected.abs().max().item()
    same(actual.double(), expected, rtol=0, atol=limit)


def check(cases, dtype, gradients=True):
    """Each case is a function and its tensors. All are recorded first, to make one program."""
    pairs = []
    for function, *tensors in cases:
        outcomes = []
        for target in ({"device": "xla"}, {"dtype": torch.float64}):
            inputs = [each.to(dtype).to(**target).requires_grad_(gradients) for each in tensors]
            y = function(*inputs)
            grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(dtype)
            outcomes.append([y, *(torch.autograd.grad(y, inputs, grad.to(y)) if gradients else ())])
        pairs += zip(*outcomes, strict=True)
    for actual, expected in pairs:
        near(actual, expected, dtype)
    assert not fallbacks()


@each_dtype
def test_matmul(dtype):
    sizes = [(1, 577, 131), (3, 4200, 1030), (130, 300, 2), (5, 1101, 333), (17, 640, 1300)]
    sizes += [(70, 33, 49), (1200, 1030, 70), (40, 1, 900), (9, 2, 2000), (300, 1026, 304)]
    sizes += [(2048, 48, 80), (96, 7, 64)]
    cases = []
    for (rows, depth, columns), *flips in itertools.product(sizes, (False, True), (False, True)):
        shapes = (rows, depth), (depth, columns)
        a, b = (
            torch.randn(s[::-1]).T if f else torch.randn(s)
            for s, f in zip(shapes, flips, strict=True)
        )
        cases.append((torch.addmm, torch.randn(columns), a, b) if flips[1] else (torch.mm, a, b))
    cases.append((lambda a, b: a @ b.mT, torch.randn(3, 7, 101), torch.randn(3, 75, 101)))
    cases.append((lambda a, b: a[1:, 1:] @ b, torch.randn(30, 129), torch.randn(128, 77)))
    check(cases, dtype, gradients=False)


def test_every_float16_is_widened_exactly():
    weights = torch.arange(1 << 16, dtype=torch.int32).short().view(torch.float16)[:, None]
    for rows in (1, 5):
        x = F.one_hot(torch.zeros(rows).long(), 64).half()
        product = x.to("xla") @ F.pad(weights, (0, 63)).to("xla").T
        same(product, weights.T.expand(rows, -1), rtol=0, atol=0)


@each_dtype
def test_weights_of_int8(dtype):
    weights, scales = torch.randint(-128, 128, (77, 203), dtype=torch.int8), torch.rand(77) / 100
    for rows in (1, 3, 21):
        operands = torch.randn(rows, 203).to(dtype), weights, scales.to(dtype)
        actual = torch._weight_int8pack_mm(*(each.to("xla") for each in operands))
        near(actual, operands[0].double() @ weights.double().T * operands[2], dtype)
    assert not fallbacks()


def test_products_of_int8_are_exact():
    a, b = (torch.randint(-128, 128, (rows, 3001), dtype=torch.int8) for rows in (33, 70))
    for left, right in ((a, b.T), (b, a.T.contiguous())):
        same(torch._int_mm(left.to("xla"), right.to("xla")), left.int() @ right.int())
    assert not fallbacks()


@each_dtype
def test_depthwise_convolutions(dtype):
    pick, cases = random.Random(0), []
    sizes = [(7, 7), (9, 40), (70, 150), (300,), (13,), (5, 6), (33, 8), (20, 21)]
    for number, size in enumerate(sizes if dtype == torch.float32 else sizes[:3]):
        channels = pick.choice([2, 7, 16, 37])
        options = {
            name: [pick.randint(low, high) for _ in size]
            for name, low, high in (("stride", 1, 3), ("padding", 2, 5), ("dilation", 1, 2))
        }
        x = torch.randn(pick.randint(1, 3), *size, channels).movedim(-1, 1)
        weight = torch.randn(channels, 1, *(pick.randint(1, 5) for _ in size))
        if number == 7:
            options["padding"] = 1
        kind = f"conv{'_transpose' if number >= 6 else ''}{len(size)}d"

        def convolve(*tensors, kind=kind, options=options | {"groups": channels}):
            return getattr(F, kind)(*tensors, **options)

        cases += [(convolve, each, weight, torch.randn(channels)) for each in (x, x.contiguous())]
    check(cases, dtype)


@each_dtype
def test_dense_convolutions(dtype):
    image = torch.randn(3, 37, 13, 11)
    last = image.contiguous(memory_format=torch.channels_last)
    cases = [(F.conv2d, x, torch.randn(21, 37, 1, 1)) for x in (image, last, image[..., :3, :3])]
    filters = torch.randn(70, 37, 3, 3).contiguous(memory_format=torch.channels_last)
    cases.append((lambda x, w: F.conv2d(x, w, stride=2), last, filters))
    cases.append((F.conv_transpose2d, last, torch.randn(37, 5, 1, 1)))
    cases.append((lambda x, w: F.conv2d(x, w, padding=1), image, torch.randn(40, 37, 3, 3)))
    cases.append((lambda x, w: F.conv_transpose2d(x, w, None, 2), image, torch.randn(37, 9, 2, 2)))
    check(cases, dtype)


@each_dtype
def test_attention_of_few_queries(dtype):
    def attend(seen=None, **options):
        def function(*x):
            mask = None if seen is None else seen.to(x[0].device)
            return F.scaled_dot_product_attention(*x, mask, enable_gqa=True, **options)

        return function

    def arrays(queries, keys, features):
        return torch.randn(2, 6, queries, features), *torch.randn(2, 2, 2, keys, features)

    none_for_one = (torch.rand(2, 1, 3, 77) < 0.7).index_fill(2, torch.tensor(1), False)
    cases = [(attend(), *arrays(1, 1301, 64)), (attend(is_causal=True), *arrays(3, 9, 7))]
    cases.append((attend(none_for_one), *arrays(3, 77, 40)))
    cases.append((attend(torch.rand(1, 6, 1, 5) < 0.8, scale=0.3), *arrays(2, 5, 33)))
    check(cases, dtype, gradients=dtype == torch.float32)


def test_attention_of_heads_that_lie_apart():
    def attend(packed):
        return F.scaled_dot_product_attention(*packed.permute(2, 0, 3, 1, 4), is_causal=True)

    def attend_to_one_sample(query, key):
        shared = key.expand(2, -1, -1, -1)
        return F.scaled_dot_product_attention(query[..., 1:], shared, shared)

    def attend_from_one_position(query, key):
        return F.scaled_dot_product_attention(query, key, key[:, :, :1].expand_as(key)).sum(2)

    cases = [(attend, torch.randn(2, 70, 3, 5, 24))]
    cases.append((lambda x: attend_from_one_position(x.detach(), x), torch.randn(2, 3, 40, 16)))
    cases.append((attend_to_one_sample, torch.randn(2, 3, 33, 17), torch.randn(1, 3, 90, 16)))
    check(cases, torch.float32)


def test_causal_attention_at_each_edge_of_a_block():
    def attend(*x):
        return F.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True)

    lengths = [(n, n) for n in (15, 16, 17, 49, 64, 65, 96, 113, 128, 209)]
    lengths += [(100, 17), (130, 80), (33, 100)]
    cases = [
        (attend, torch.randn(2, 4, queries, 72), *torch.randn(2, 2, 2, keys, 72))
        for queries, keys in lengths
    ]
    check(cases, torch.float32)


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_gelu(form):
    def gelu(x):
        return F.gelu(x, approximate=form)

    x = torch.randn(5, 7, 33)
    cases = [(gelu, x), (gelu, x.mT), (lambda x: gelu(x[1:, ::2]), x), (gelu, x[0, 0, 0])]
    cases.append((lambda x: gelu(x).mT.contiguous() + gelu(x + 1).sum(), x))
    check(cases, torch.float32)
    assert gelu(torch.full((40,), torch.nan, device="xla")).isnan().all()


def test_gelus_slope_with_a_number_on_the_host():
    def slopes(x):
        pairs = itertools.permutations([x, torch.tensor(0.5)])
        return [torch.ops.aten.gelu_backward(*pair, approximate="tanh") for pair in pairs]

    x = torch.randn(5, 77)
    same(slopes(x.to("xla")), slopes(x))


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_gelu_is_no_less_accurate_than_the_cpus(form):
    powers = torch.logspace(-30, 12, 99)
    x = torch.cat([torch.linspace(-9, 9, 200_001), powers, -powers])

    def errors(device):
        outcomes = []
        for given in (x.to(device), x.double()):
            given = given.clone().requires_grad_()
            y = F.gelu(given, approximate=form)
            slope = torch.autograd.grad(y, given, torch.ones_like(y))[0]
            outcomes.append(torch.stack([y.cpu().double() / x.where(x != 0, 1), slope.cpu()]))
        return (outcomes[0] - outcomes[1]).abs().amax(1)

    assert (errors("xla") <= errors("cpu") + torch.finfo().eps).all()


def test_sums_down_columns():
    cases = [(lambda x: x.sum(0), torch.randn(shape)) for shape in ((1031, 77), (35, 9, 300))]
    cases.append((lambda x: x.sum((0, 1), keepdim=True), torch.randn(9, 67, 130)))
    cases.append((lambda x: x[1:].sum(0), torch.randn(200, 100)))
    cases.append((lambda x: x.mT.sum(0), torch.randn(200, 100)))
    cases.append((lambda x: x.sum(0), torch.full((300_000, 32), 0.1)))
    check(cases, torch.float32)


def test_ops_along_rows():
    x, affine = torch.randn(3, 5, 77) + 1, torch.randn(2, 77)
    cases = [(lambda x, *affine: F.layer_norm(x, [77], *affine), x, *affine)]
    cases.append((lambda x, *affine: F.layer_norm(x, [5, 77], *affine), x, *torch.randn(2, 5, 77)))
    cases += [(lambda x: x.softmax(-1), x), (lambda x: x.log_softmax(2), x)]
    cases += [(lambda x: x[1:].log_softmax(2), x), (lambda x: x.mT.softmax(1), x)]
    check(cases, torch.float32)


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "tanh", "relu"])
def test_recurrent_layers(kind):
    for length, batch, size in ((9, 13, 37), (3, 1, 530)):
        make, options = getattr(nn, kind, nn.RNN), {"nonlinearity": kind} if kind.islower() else {}
        layer = make(5, size, bidirectional=batch > 1, **options)
        x, outcomes = 3 * torch.randn(length, batch, 5), []
        for target in ("xla", torch.float64):
            model, given = copy.deepcopy(layer).to(target), x.to(target).requires_grad_()
            y, state = model(given)
            loss = y.sin().sum() + (state[1] if kind == "LSTM" else state).square().sum()
            outcomes.append([y, *torch.autograd.grad(loss, [given, *model.parameters()])])
        for actual, expected in zip(*outcomes, strict=True):
            near(actual, expected, torch.float32)


def test_norms_in_either_layout():
    def batch_norm(x, weight, bias):
        return F.batch_norm(x, None, None, weight, bias, training=True)

    image, affine = torch.randn(7, 39, 23, 19) + 2, torch.randn(2, 39)
    cases = [
        (batch_norm, x, *affine) for x in (image, image.movedim(1, 3).contiguous().movedim(3, 1))
    ]
    cases.append((lambda x, *affine: F.group_norm(x, 13, *affine), image, *affine))
    check(cases, torch.float32)


def test_resampling_and_pooling():
    image = torch.randn(3, 5, 17, 9)
    functions = [
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
        lambda x: F.interpolate(x, scale_factor=(2, 4), mode="bicubic"),
        lambda x: F.interpolate(x, scale_factor=3),
        lambda x: F.adaptive_avg_pool2d(x, (5, 4)),
        lambda x: F.pad(x, (3, 1, 0, 2), "reflect"),
        # Without clipping, the gradient of this would take terabytes.
        lambda x: F.avg_pool2d(x, (100_000, 100_000), ceil_mode=True),
        lambda x: F.avg_pool2d(x, 4, 9),
        lambda x: F.avg_pool2d(x, (40, 3), padding=(3, 1), ceil_mode=True),
    ]
    check([(function, image) for function in functions], torch.float32)


@pytest.mark.parametrize("count", [1, 3, 50])
def test_joining_large_tensors(count):
    for dtype, dim in ((torch.uint8, 0), (torch.float32, 1), (torch.bfloat16, -1)):
        whole = (9 * torch.rand(53, 53, 301)).to(dtype)
        parts = [whole.narrow(dim, i, whole.size(dim) - i).contiguous() for i in range(count)]
        same(torch.cat([each.to("xla") for each in parts], dim), torch.cat(parts, dim))


def test_joining_many_tensors():
    for dtype, dim in ((torch.bfloat16, 0), (torch.int64, 1), (torch.complex64, 2)):
        parts = [(9 * torch.randn(3, 5, 7).narrow(dim, 0, i % 4)).to(dtype) for i in range(50)]
        same(torch.cat([each.to("xla") for each in parts], dim), torch.cat(parts, dim))


def test_adding_rows():
    index = torch.randint(301, (5003,))
    offsets = torch.tensor([0, 0, 7, 7, 1000, 5003])

    def on(x):
        return index.to(x.device)

    def bags(mode):
        def function(table, weights=None):
            places = on(table), table, offsets.to(table.device)
            return F.embedding_bag(*places, mode=mode, per_sample_weights=weights, padding_idx=3)

        return function

    table, rows = torch.randn(301, 37), torch.randn(5003, 37)
    cases = [(lambda x, y: x.index_add(0, on(x), y, alpha=2), table, rows)]
    cases.append((lambda x, y: x.scatter_add(0, on(x)[:, None].expand_as(y), y), table, rows))
    cases.append((lambda x: x[on(x).view(-1, 1)], table))
    cases.append((lambda x: F.embedding(on(x), x, 5, scale_grad_by_freq=True), table))
    cases += [(bags("mean"), table), (bags("sum"), table, torch.randn(5003))]
    check(cases, torch.float32)


@pytest.mark.parametrize("descending", [False, True])
def test_sorting_is_stable(descending):
    special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, -torch.nan, 1e-40])
    for width in (7, 255, 5003):
        x = torch.cat([(9 * torch.randn(3, width)).round(), special.repeat(3, 3)], 1)
        x = x[:, torch.randperm(x.shape[1])].T
        expected = x.sort(dim=0, descending=descending, stable=True)
        actual = x.to("xla").sort(dim=0, descending=descending, stable=True)
        same(actual.indices, expected.indices)
        same(bits(actual.values), bits(expected.values))
    x = torch.randperm(3 * 5003).view(3, -1).float()
    for count in (1, 50, 300):
        same(*(tuple(each.topk(count, largest=descending)) for each in (x.to("xla"), x)))


@pytest.mark.compiled_only
def test_all_these_hold_without_avx512():
    command = ["-m", "pytest", "-q", "-k", "(compile or gelu) and not avx512 and not amx", __file__]
    run_command([sys.executable, *command], {"ATEN_CPU_CAPABILITY": "avx2"})


@pytest.mark.compiled_only
def test_bfloat16_goes_to_aten_on_a_cpu_with_amx(tmp_path):
    program = """
        import torch
        torch.cpu._is_amx_tile_supported = lambda: True
        for function, *shapes in (
            (torch.addmm, (333,), (70, 301), (301, 333)),
            (torch.addmm, (70,), (333, 601), (601, 70)),
            (lambda a, b: a.mT @ b.mT, (3, 301, 170), (3, 133, 301)),
        ):
            tensors = [torch.randn(shape).bfloat16() for shape in shapes]
            actual = function(*(each.to("xla") for each in tensors))
            expected = function(*(each.double() for each in tensors))
            torch.testing.assert_close(actual.cpu().double(), expected, rtol=2**-7, atol=0.1)
    """
    run_python(program, XLA_FLAGS=f"--xla_dump_to={tmp_path}")
    programs = "".join(file.read_text() for file in tmp_path.glob("*before_optimizations.txt"))
    assert programs.count('"torch_pjrt.aten_matmul"') == 3
