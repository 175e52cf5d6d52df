"""The interpreter's ways around ATen's calls: its own loops, and kernel calls that it repeats."""

import pytest
import torch
import torch.nn.functional as F
from support import counter, same, settle

pytestmark = pytest.mark.parametrize("executor", ["interpret"], indirect=True)


@pytest.mark.parametrize("shape", [(3, 5, 67), (2, 33, 4099)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_arithmetic_gives_the_cpus_bits(dtype, shape):
    def program(x):
        views = x, x[..., 3:40], x[:, :1], x.transpose(0, 1), x[..., :1], x[..., ::2], x[1, 2, 3]
        results = [x.float(), x.bfloat16().float(), x.add(x, alpha=2), x**3, x.float().rsqrt()]
        for a in views:
            results += [-a, a**2, a.bfloat16(), a.clone().mul_(a)]
            partners = (a, a[:1], a[..., :1], a[0]) if a.dim() else (x,)
            results += [
                op(a, b) for op in (torch.add, torch.sub, torch.mul, torch.div) for b in partners
            ]
        return results

    x = torch.randn(shape).to(dtype)
    x[0, 0, :4] = torch.tensor([0, torch.inf, torch.nan, 1e-39])
    same(program(x.to("xla")), program(x), rtol=0, atol=0)


@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (4, 64), (67, 1), (33, 19), (1, 1024)])
def test_small_ops_along_rows(depth, columns):
    def program(row, weight, bias, picks):
        results = [row @ weight[:, :1].expand(-1, columns), bias.view(1, -1).addmm_(row, weight)]
        for each in (weight, weight.T.contiguous().T, weight.repeat(2, 2)[:depth, :columns]):
            results += [row @ each, row[0] @ each, bias.addmm(row, each), bias[0].addmm(row, each)]
            results += [bias.addmm(row, each, alpha=2), bias.addmm(row, each, beta=0)]
            results += [each.gather(1, picks), each[:1].gather(-1, picks[:1, :1])]
            results += [each[:3].logsumexp(-1), each[0].logsumexp(0, True), each.logsumexp(0)]
        return results

    given = torch.randn(1, depth), torch.randn(depth, columns), torch.randn(columns)
    given += (torch.randint(columns, (depth, 3)),)
    same(program(*(each.to("xla") for each in given)), program(*given), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("count", [1, 77, 300_001])
def test_arithmetic_with_numbers_and_given_outputs_gives_the_cpus_bits(count):
    def program(x):
        results = []
        for number in (3, 0.1, True, 2**62 + 1, 2**63 + 5, 1e300, torch.tensor(0.3).double()):
            results += [x + number, x * number, x / number, number * x, x.clone().div_(number)]
        results += [x - 0.1, 0.1 - x, x.add(2, alpha=3), x + 1j, x.bfloat16() * 0.3]
        for op in (torch.add, torch.mul, torch.div, torch.maximum):
            whole = x.new_zeros(3, count)
            op(x.abs(), x, out=whole[1])
            op(x.abs(), x, out=whole.view(-1, 3)[:, 0])
            doubles, own = x.double(), x.neg()
            results += [whole, op(x.abs(), x, out=doubles), op(own, x, out=own)]
        return [*results, torch.pow(x, 2, out=x.clone()), torch.pow(x, 3, out=x.clone())]

    x = torch.randn(count)
    same(program(x.to("xla")), program(x), rtol=0, atol=0)


def test_a_float64_number_on_the_host_is_not_rounded_before_it_meets_one_on_the_device():
    def program(device):
        one, near_one = (
            torch.tensor(1.0, device=device),
            torch.tensor(1 + 1e-10, dtype=torch.double),
        )
        return torch.sub(one, near_one, out=one.clone()), one.sub_(near_one)

    same(program("xla"), program("cpu"), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}, {"scale_grad_by_freq": True}], ids=str)
def test_a_lookups_gradient_has_the_cpus_bits(options):
    def program(weight, picks):
        kinds = picks, picks.T, picks.int()[:, ::2], picks[0, 0], picks[:0]
        looked_up = [F.embedding(each, weight.requires_grad_(), **options) for each in kinds]
        return [torch.autograd.grad(y, weight, y.detach() * 0.3) for y in looked_up]

    weight, picks = torch.randn(40, 77), torch.randint(40, (30, 50))
    same(program(weight.to("xla"), picks.to("xla")), program(weight, picks), rtol=0, atol=0)


def attend(a, b, **options):
    q, k, v = (
        each.view(2, 32, 2, 16).transpose(1, 2) for each in (a[:, :32], b[:, 32:], a[:, 32:])
    )
    return F.scaled_dot_product_attention(q, k, v, **options)


# Each takes two matrices of 64 by 64, and a number.
REPEATED = {
    "mm": lambda a, b, _: a @ b.T,
    "addmm": lambda a, b, _: torch.addmm(b[3], a, b),
    "addmm with a factor": lambda a, b, number: torch.addmm(b[3], a, b, alpha=number),
    "layer_norm": lambda a, b, number: F.layer_norm(a, [64], b[1], b[2], eps=number),
    "log_softmax": lambda a, b, _: (a + b).log_softmax(-1) * a.softmax(-1),
    "gelu": lambda a, b, _: F.gelu(a + b) * F.gelu(a),
    "cat": lambda a, b, _: torch.cat([a.repeat(8, 4), b.repeat(8, 5)], 1),
    "attention": lambda a, b, number: attend(a, b, is_causal=True, scale=number / 4),
    "masked attention": lambda a, b, _: attend(a, b, attn_mask=b.detach().view(4, 32, 32)[1]),
}
NOT_REPEATED = {
    "addmm of a matrix": lambda a, b, _: torch.addmm(b, a, b),
    "addmm_": lambda a, b, _: b.clone().addmm_(a, b),
    "mm of a gathered operand": lambda a, b, _: a[:, ::2] @ b[::2],
    "mm in float16": lambda a, b, _: a.round().half() @ b.round().half(),
    "cat of two types": lambda a, b, _: torch.cat([a.repeat(8, 8), b.repeat(8, 8).double()]),
    "cat of a transposed part": lambda a, b, _: torch.cat([a.repeat(8, 8), b.repeat(8, 8).T]),
}


@pytest.mark.parametrize("name", [*REPEATED, *NOT_REPEATED])
def test_a_kernel_call_is_repeated_only_if_it_did_all_the_work(name):
    function = (REPEATED | NOT_REPEATED)[name]
    # At first the two operands are one tensor, so their addresses do not tell them apart.
    for step, number in enumerate([1.0, 1.0, 2.0, 1.0, 1.0]):
        settle()
        given, outcomes = torch.randn(2, 64, 64), []
        for device in ("xla", "cpu"):
            a, b = (each.to(device, copy=True).requires_grad_(name in REPEATED) for each in given)
            y = function(a, b if step else a, number)
            grads = torch.autograd.grad(y.sin().sum(), a) if name in REPEATED else ()
            outcomes.append([y, a, b, *grads])
        same(*outcomes, rtol=1e-4, atol=1e-3)
    assert (counter("RepeatedKernelCalls") > 0) == (name in REPEATED)
