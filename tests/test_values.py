"""Programs whose values a compiler or a kernel could change, though each op alone is right."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import bits, same
from support.fresh import run_fresh

from torch_pjrt import _C


def sent(values, device, **options):
    """Made on the host, so that the compiler cannot see the values."""
    return torch.as_tensor(values, **options).to(device, copy=True)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def shifted_write(device):
    x = sent(torch.arange(6.0), device)
    x[1:] = x[:-1].clone()
    return x[None].relu()


def differences_in_place(device):
    x = sent(normal(5, 9), device) * 2
    x[:, 1:] = x[:, 1:] - x[:, :-1]
    return x[None].abs()


def two_divisions(device):
    divisor = sent([1e20, 1e-25], device)
    return sent([1e30, 1e-30], device) / divisor / divisor


def log_of_exp(device):
    return sent([90.0, -120.0, 0.0], device).exp().log()


def root_of_square(device):
    return sent([3e22, -2.0], device).square().sqrt()


def product_with_mask(device):
    return sent([math.nan, math.inf, -1.0], device) * sent([False] * 3, device)


def division_by_constant(device):
    return sent(torch.arange(1.0, 200.0), device) / torch.full((199,), 41.0, device=device)


def product_minus_its_maximum(device):
    y = sent(normal(64, 33), device) * 0.7
    return y - y.amax(1, keepdim=True)


def difference_of_equal_products(device):
    a, b, c, d = (sent(normal(50, seed=seed), device) for seed in (1, 2, 1, 2))
    return a * b - c * d


def exp_of_constant_nan(device):
    return (sent(normal(8), device) * math.nan).exp().isnan()


def angle_of_constant_zeros(device):
    zeros = torch.zeros(3, device=device)
    return torch.atan2(zeros, zeros)


def negative_zero_plus_zero(device):
    x = sent([-0.0], device)
    return torch.cat([x + torch.zeros(1, device=device), x + 0.0, torch.zeros_like(x) + x])


def norm_of_one_element(device):
    return sent([[3e30], [-1e-30]], device).norm(2, 1)


def gelu_far_from_zero(device):
    return F.gelu(sent([-1e10, -math.inf, 1e10, -50.0], device)) + 0.0


def window_in_padding(device):
    return F.max_pool2d(sent(normal(1, 2, 2, 2), device), 2, 1, 1, 3)


EXACT = [
    shifted_write,
    differences_in_place,
    two_divisions,
    log_of_exp,
    root_of_square,
    product_with_mask,
    division_by_constant,
    product_minus_its_maximum,
    difference_of_equal_products,
    exp_of_constant_nan,
    angle_of_constant_zeros,
    negative_zero_plus_zero,
    norm_of_one_element,
    gelu_far_from_zero,
    window_in_padding,
]


def is_exact(program):
    actual, expected = (program(device).cpu() for device in ("xla", "cpu"))
    if expected.is_floating_point():  # A NaN's sign means nothing.
        actual, expected = (x.where(~x.isnan(), math.nan) for x in (actual, expected))
    return torch.equal(bits(actual), bits(expected))


@pytest.mark.parametrize("program", EXACT)
def test_a_program_gives_the_cpus_bits(program):
    assert is_exact(program), f"{program('xla')} is not {program('cpu')}"


def wrong_programs():
    return {program.__name__ for program in EXACT if not is_exact(program)}


@pytest.mark.parametrize(
    ("disabled", "workaround", "programs"),
    [
        ("cse_barrier_expander", "turning algsimp off", {"two_divisions", "log_of_exp"}),
        ("algsimp", "hlo::rounded_once", {"difference_of_equal_products"}),
        ("algsimp", "hlo::unknown_to_llvm", {"exp_of_constant_nan", "angle_of_constant_zeros"}),
        ("none", "hlo::materialized", {"shifted_write"}),
    ],
)
@pytest.mark.compiled_only
def test_the_plugin_still_needs_a_workaround(disabled, workaround, programs):
    """With cse_barrier_expander on, the barriers that the guards rest on are erased."""
    options = {"TORCH_PJRT_COMPILE_OPTIONS": f"xla_disable_hlo_passes={disabled}"}
    assert programs & run_fresh(wrong_programs, options), f"{workaround} can go"


def test_the_plugins_erf_still_stops_short_of_one():
    """hlo::unary can give erf as it is once this fails."""
    erf = _C.ImportedProgram("""
        func.func @main(%x: tensor<1xf32>) -> tensor<1xf32> {
          %y = chlo.erf %x : tensor<1xf32> -> tensor<1xf32>
          return %y : tensor<1xf32>
        }""")
    assert erf.run([torch.tensor([1e10])])[0] < 1


def test_the_plugin_still_drops_an_added_zero():
    """The constants of an export have no guards, so hlo::unfolded can go once this fails."""
    from torch_xla.stablehlo import exported_program_to_stablehlo

    class AddZeros(torch.nn.Module):
        def forward(self, x):
            return x + torch.zeros(1)

    x = torch.tensor([-0.0])
    program = exported_program_to_stablehlo(torch.export.export(AddZeros(), (x,)))
    assert program(x).cpu().signbit()


def long_dot(x, y):
    return x.abs() @ y.abs()


ACCURATE = {
    "dot": (long_dot, [(3_000_000,)] * 2),
    "one row": (long_dot, [(1, 500_000), (500_000, 3)]),
    "one column": (long_dot, [(3, 500_000), (500_000, 1)]),
    "cumsum": (lambda x: x.abs().cumsum(0), [(100_000,)]),
    "cumsum of columns": (lambda x: x.abs().cumsum(0), [(20_000, 3)]),
    "cumprod": (lambda x: x.cumprod(0), [(300_000,)], lambda x: 1 + 1e-4 * x),
    "std of huge data": (lambda x: x.std(1), [(3, 50)], lambda x: x * 1e25),
    "var far from zero": (lambda x: x.var(0), [(5000, 3)], lambda x: x + 1e4),
    "flat layer norm": (lambda x: F.layer_norm(x, (768,)), [(2, 768)], lambda x: x * 0 + 999.9),
    "flat group norm": (lambda x: F.group_norm(x, 1), [(1, 2, 64, 64)], lambda x: x * 0 + 99.9),
}


def inaccurate_programs():
    wrong = set()
    for name, (function, shapes, *change) in ACCURATE.items():
        inputs = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
        inputs = [change[0](x) for x in inputs] if change else inputs
        exact = function(*(x.double() for x in inputs))
        ours, cpus = (
            (function(*(x.to(device) for x in inputs)).cpu() - exact).abs().max()
            for device in ("xla", "cpu")
        )
        if not ours <= cpus + 4 * torch.finfo().eps * exact.abs().max():
            wrong.add(f"{name}: off by {ours}, and on the CPU by {cpus}")
    return wrong


@pytest.mark.parametrize("kernels", ["on", "off"])
def test_long_sums_are_as_accurate_as_the_cpus(kernels):
    assert not run_fresh(inaccurate_programs, {"TORCH_PJRT_CPU_KERNELS": kernels})


def test_a_masked_pixel_stays_out_of_a_convolution():
    weight, image = normal(32, 32, 3, 3), normal(2, 32, 12, 12)
    weight[:, :, 2], weight[:, :, 1, 1:] = 0, 0
    changed = image.clone()
    changed[:, :, 5, 6] = 1e6
    before, after = (F.conv2d(x.to("xla"), weight.to("xla"), padding=1) for x in (image, changed))
    assert torch.equal(before[:, :, :5].cpu(), after[:, :, :5].cpu())
    assert torch.equal(before[:, :, 5, :7].cpu(), after[:, :, 5, :7].cpu())


@pytest.mark.parametrize("size", [3, 70_000])
def test_adam_without_momentum_keeps_the_last_gradient(size):
    parameter = torch.nn.Parameter(torch.zeros(size, device="xla"))
    optimizer = torch.optim.Adam([parameter], betas=(0.0, 0.9))
    for scale in (1e5, 1e-5):
        parameter.grad = (normal(size) * scale).to("xla")
        optimizer.step()
    assert torch.equal(optimizer.state[parameter]["exp_avg"].cpu(), parameter.grad.cpu())


@pytest.mark.parametrize(
    "write",
    [
        lambda x, index: x.index_put_((index,), x.new_ones(())),
        lambda x, index: x.index_put_((index,), x.new_ones(2), accumulate=True),
        lambda x, index: x.index_add_(0, index, x.new_ones(2)),
        lambda x, index: x.index_fill_(0, index, 7),
        lambda x, index: x.index_copy_(0, index, x.new_ones(2)),
        lambda x, index: x.scatter_(0, index, 7),
        lambda x, index: x.scatter_add_(0, index, x.new_ones(2)),
        lambda x, index: torch.index_select(x + 1, 0, index.repeat(2), out=x),
    ],
)
def test_a_refused_write_changes_nothing(write):
    x = sent(torch.arange(4.0), "xla")
    write(x, sent([2, 9], "xla"))
    with pytest.raises(IndexError):
        x.cpu()
    same(x, torch.arange(4.0))


@pytest.mark.parametrize("function", [torch.sin, torch.cos])
def test_a_sine_far_from_the_real_axis_keeps_its_zero_part(function):
    x = torch.tensor([100j, -100j, 1 + 2j])
    same(torch.view_as_real(function(x.to("xla"))), torch.view_as_real(function(x)))


@pytest.mark.compiled_only
def test_a_layer_norm_whose_scale_is_denormal():
    """The CPU overflows on it in float32."""
    x = torch.tensor([[0, 3e38, 0, 3e38]])
    same(F.layer_norm(x.to("xla"), (4,)), F.layer_norm(x.double(), (4,)).float())


@pytest.mark.compiled_only
def test_the_tail_of_gelus_gradient_keeps_its_digits():
    def slope(x):
        return torch.ops.aten.gelu_backward(torch.ones_like(x), x, approximate="tanh")

    x = torch.linspace(-5.1, -4, 50)
    same(slope(x.to("xla")), slope(x.double()).float(), rtol=1e-4, atol=0)


def test_a_window_that_is_all_padding_passes_no_gradient():
    """The CPU writes it out of bounds."""
    x = torch.ones(1, 2, 1, 21, device="xla", requires_grad=True)
    F.max_pool2d(x, 2, 2, 1, 3, ceil_mode=True).sum().backward()
    same(x.grad, torch.zeros(x.shape))


def test_interpolation_spreads_an_infinity_as_the_cpu_does():
    x = torch.tensor([[[[1, torch.inf, 2, 3], [1, 1, 1, 1]]]])
    same(*(F.interpolate(each, scale_factor=2, mode="bilinear") for each in (x.to("xla"), x)))


def test_an_infinite_gradient_through_a_gru_is_the_cpus():
    def gradient(device):
        x, state = sent(normal(1, 1, 3), device), sent(normal(1, 1, 3, seed=1), device)
        weights = [sent(normal(9, 3, seed=seed), device).requires_grad_() for seed in (2, 3)]
        y = torch.gru(x, state, weights, False, 1, 0, True, False, False)[0]
        return torch.autograd.grad(y, weights, torch.full_like(y, torch.inf))

    same(gradient("xla"), gradient("cpu"))


def test_softmax_reaches_the_smallest_normal_number():
    x = torch.tensor([0, *[-87.32] * 9])
    same(x.to("xla").softmax(0), x.softmax(0), rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_logsumexp_of_rows_whose_maximum_is_not_finite(dtype):
    inf = torch.inf
    x = torch.tensor([[-inf, -inf], [-inf, 2], [1e4, 1e4], [inf, 1], [torch.nan, 0]]).to(dtype)
    x = x[:3] if dtype.is_complex else x

    def sums(x):
        return x.logsumexp(1), x[1:].logsumexp((0, 1), True), x[:, :0].logsumexp(1)

    same(sums(x.to("xla")), sums(x))


def test_an_infinite_weight_spoils_only_its_own_pixels_of_a_transposed_convolution():
    x, weight = normal(2, 19, 3, 4), normal(19, 1, 3, 2)
    weight[17, 0, 1, 0] = torch.inf

    def spread(*tensors):
        return F.conv_transpose2d(*tensors, stride=2, padding=(1, 0), groups=19)

    same(spread(x.to("xla"), weight.to("xla")), spread(x.double(), weight.double()).float())
