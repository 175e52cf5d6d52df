"""Loops and branches inside a program give what a Python loop gives on the CPU."""

import copy
import signal
import subprocess
import sys
import time

import pytest
import torch
from support import counter, executions, fallbacks, same, settle
from torch import nn
from torch._higher_order_ops import associative_scan, map
from torch._higher_order_ops import scan as torch_scan
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from torch_xla import _XLAC, stablehlo
from torch_xla.experimental.fori_loop import fori_loop, while_loop
from torch_xla.experimental.gradient_accumulation import gradient_accumulation
from torch_xla.experimental.gru import GRU
from torch_xla.experimental.scan import scan
from torch_xla.experimental.scan_layers import scan_layers


def in_python(fn, carry, xs):
    ys = []
    for x in xs:
        carry, y = fn(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


def outcome(function, inputs, device):
    """The results, and the gradients of a loss of them all."""
    given = [x.detach().to(device).requires_grad_(x.requires_grad) for x in inputs]
    results = torch.utils._pytree.tree_leaves(function(*given))
    losses = [r.float().sin().sum() for r in results if r.requires_grad]
    if losses:
        sum(losses).backward()
    return results, [torch.zeros_like(x) if x.grad is None else x.grad for x in given]


def check(ours, reference, *inputs, in_python=0, **tolerances):
    expected = outcome(reference, inputs, "cpu")
    settle()
    same(outcome(ours, inputs, "xla"), expected, **tolerances or {"rtol": 1e-4, "atol": 1e-4})
    assert (counter("ControlFlowInPython"), fallbacks()) == (in_python, [])


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        context.save_for_backward(x, scale)
        return x * scale

    @staticmethod
    def backward(context, grad):
        x, scale = context.saved_tensors
        return grad * scale, grad * x


def recurrent(loop, w, h, xs):
    doubled = w * 2  # A closure that is no leaf.

    def step(carry, x):
        state, count = carry
        state = torch.tanh(state @ w.T + x @ doubled) / (count + 1)
        return (state, count + 1), state.sum(0)

    return loop(step, (h, torch.zeros((), dtype=torch.int64, device=h.device)), xs)


def checkpointed(loop, w, h, xs):
    def step(state, x):
        return checkpoint(lambda s: (s @ w + x).sin(), state, use_reentrant=False), x.argmax()

    return checkpoint(loop, step, h, xs, use_reentrant=False)


def nested(loop, w, h, xs):
    def step(state, x):
        return loop(lambda s, row: ((s @ w).tanh() + row, row.sum()), state, x)

    return loop(step, h, xs)


def swapping(loop, w, h, xs):
    return loop(lambda pair, x: ((pair[1], x), w), (h, -h), xs.transpose(0, 1).transpose(0, 1))


def reading(loop, w, h, xs):
    return loop(lambda s, x: (s @ w if x.sum() > 0 else s + x, s), h, xs)


def growing(loop, w, h, xs):
    return loop(lambda s, x: (torch.cat([s, x @ w]), x), h, xs)


def past_the_mode(loop, w, h, xs):
    return loop(lambda s, x: (Scaled.apply(s + x, w), s), h, xs)


@pytest.mark.parametrize("wanting", ["all", "closure", "carry", "rows", "none"])
@pytest.mark.parametrize("case", [recurrent, checkpointed, nested, swapping])
def test_scan(case, wanting):
    shapes = {"closure": (3, 3), "carry": (3, 3), "rows": (5, 3, 3)}
    inputs = [torch.randn(s, requires_grad=wanting in ("all", n)) for n, s in shapes.items()]
    check(lambda *x: case(scan, *x), lambda *x: case(in_python, *x), *inputs)


@pytest.mark.parametrize("case", [reading, growing, past_the_mode])
def test_a_body_that_cannot_be_captured_runs_in_python(case):
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(3, 3), (3, 3), (5, 3, 3)]]
    check(lambda *x: case(scan, *x), lambda *x: case(in_python, *x), *inputs, in_python=1)


def test_scan_under_autocast_and_dynamo():
    def mixed(loop, w, h, xs):
        with torch.autocast(w.device.type):
            return loop(lambda s, x: (s + F.linear(x, w), x), h, xs)[0] + F.linear(h, w)

    inputs = [torch.randn(shape, requires_grad=True) for shape in [(3, 3), (3, 3), (2, 3, 3)]]
    check(
        lambda *x: mixed(scan, *x), lambda *x: mixed(in_python, *x), *inputs, rtol=0.03, atol=0.06
    )
    compiled = torch.compile(lambda *x: recurrent(scan, *x), backend="openxla")
    check(compiled, lambda *x: recurrent(in_python, *x), *inputs)


def test_each_iteration_draws_anew_and_the_gradient_sees_the_same_draws():
    def step(carry, x):
        noise = torch.rand_like(x)  # The gradient does not need it.
        return carry + noise, F.dropout(x)

    xs = torch.ones(6, 64, device="xla", requires_grad=True)
    _, ys = scan(step, torch.zeros(64, device="xla"), xs)
    ys.sum().backward()
    same(xs.grad, ys)
    again = scan(step, torch.zeros(64, device="xla"), xs)[1]
    assert len(torch.cat([ys, again]).cpu().unique(dim=0)) == 12
    assert counter("ControlFlowInPython") == 0


def test_a_long_scan_is_a_short_program_that_does_not_copy_its_carry():
    def step(carry, row):
        table, total = carry
        return (table, total + table[row].sum()), None

    table, rows = torch.randn(4096, 1024), torch.randint(4096, (50_000, 1))
    (_, total), ys = scan(step, (table.to("xla"), torch.zeros((), device="xla")), rows.to("xla"))
    text = _XLAC._get_xla_tensors_hlo([total])
    assert ys is None
    assert len(text.splitlines()) < 300
    same(total, table.sum(1)[rows].sum(), rtol=1e-3, atol=1)  # Copies would move 800 GB.


def test_mistakes_are_named():
    ones = torch.ones(3, 2, device="xla")
    for fn, xs in [(None, ones), (max, ()), (max, (ones, ones[:2])), (max, ones[:0])]:
        with pytest.raises(ValueError, match="scan: expected"):
            scan(fn, ones, xs)
    with pytest.raises(RuntimeError, match="size of tensor"):
        scan(lambda carry, x: (carry.T + x, None), ones, ones)
    with pytest.raises(IndexError):
        scan(lambda carry, i: (carry, ones[i[None]]), ones, torch.arange(5).to("xla"))[1].cpu()
    with pytest.raises(ValueError, match="expected 2 results, got 1"):
        while_loop(lambda a, b: a.sum() > 0, lambda a, b: a, (ones, ones))
    same(ones, torch.ones(3, 2))


def collatz(loop, start, limit):
    def step(n, count):
        return torch.where(n % 2 == 0, n // 2, 3 * n + 1), count + 1

    return loop(lambda n, count: (n != 1) & (count < limit), step, (start, torch.zeros_like(start)))


@pytest.mark.parametrize("loop", [while_loop, torch.while_loop])
def test_a_while_loop_is_one_execution(loop):
    for start, expected in [(27, 111), (1, 0)]:
        given = torch.tensor(start).to("xla"), torch.tensor(500).to("xla")
        settle()
        assert collatz(loop, *given)[1].item() == expected
        assert (executions(), counter("ControlFlowInPython")) == (1, 0)


def test_loops_with_gradients_and_bounds():
    def powers(x, w):
        count, value = fori_loop(torch.tensor(2, device=x.device), 6, lambda v: v @ w, x)
        return count, value

    x, w = torch.randn(3), torch.randn(3, 3)
    for needs_gradient in (False, True):
        w.requires_grad_(needs_gradient)
        expected = lambda x, w: (torch.tensor(0), x @ w @ w @ w @ w)  # noqa: E731
        check(powers, expected, x, w, in_python=needs_gradient)


def branching(x, w):
    return torch.cond(x.sum() > 0, lambda x: (x @ w).sin(), lambda x: x * 2, (x,))


def scanning(x, w):
    def step(carry, row):
        return (carry @ w + row).tanh(), carry * 2

    return torch_scan(step, x[0], x, reverse=True)


def mapping(x, w):
    return map(lambda row, w: row @ w, x, w)


def looping(x, w):
    count = torch.zeros((), dtype=torch.int64, device=x.device)
    return torch.while_loop(lambda i, v: i < 3, lambda i, v: (i + 1, (v @ w).sin()), (count, x))


def prefixes(x, w):
    return associative_scan(torch.add, x @ w, 0, combine_mode="generic")


HIGHER_ORDER = [branching, scanning, mapping, looping, prefixes]


@pytest.mark.parametrize("function", HIGHER_ORDER)
def test_torchs_own_ops(function):
    x, w = torch.randn(4, 3), torch.randn(3, 3)
    compiled = torch.compile(function, backend="openxla", fullgraph=True)
    for ours, sign in [(function, 1), (compiled, -1)]:
        check(ours, function, sign * x, w)
        assert (executions(), counter("DynamoRecordedOpByOp")) == (1, 0)
    w.requires_grad_()
    for ours in (function, compiled):
        # The backward pass of a while loop must learn how long the forward pass ran.
        check(ours, function, x.requires_grad_(), w, in_python=function is looping)


@pytest.mark.compiled_only
@pytest.mark.parametrize("function", HIGHER_ORDER[:4])
def test_exports_keep_their_control_flow(function):
    model = type("Model", (nn.Module,), {"forward": lambda _, x, w: function(x, w)})()
    x, w = torch.randn(4, 3), torch.randn(3, 3)
    exported = stablehlo.exported_program_to_stablehlo(torch.export.export(model, (x, w)))
    assert ("stablehlo.if" if function is branching else "while") in exported.get_stablehlo_text()
    for sign in (1, -1):
        same(exported(sign * x, w), function(sign * x, w), rtol=1e-4, atol=1e-4)


def test_layers_and_accumulation():
    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
    ours, batches = copy.deepcopy(layers).to("xla"), torch.randn(5, 2, 4)

    def step(batch, count):
        return scan_layers(ours, batch).square().mean(), count + 1

    loss, count = gradient_accumulation(
        step, [batches.to("xla")], ours, torch.zeros((), device="xla")
    )
    expected = nn.Sequential(*layers)(batches).square().mean()
    expected.backward()
    same((loss, count.item()), (expected, 5.0))
    same(*([p.grad for p in each.parameters()] for each in (ours, layers)))
    with pytest.raises(ValueError, match="like the first"):
        scan_layers([nn.Linear(4, 4), nn.Linear(4, 2)], batches)
    with pytest.raises(ValueError, match="one positive length"):
        gradient_accumulation(step, [batches, batches[:2]], ours)
    gru = GRU(4, 3)
    same(copy.deepcopy(gru).to("xla")(batches.to("xla")), gru(batches))


ENDLESS = """
import torch, torch_pjrt
from torch_xla.experimental.fori_loop import while_loop
start = torch.zeros((), device="xla")
result = while_loop(lambda x: x >= 0, lambda x: x.sin().abs(), (start,))[0]
torch_pjrt._C.compile_pending()
try:
    print("running", flush=True)
    result.item()
except KeyboardInterrupt:
    try:
        result.item()
    except RuntimeError as error:
        print(error)
    print(torch.ones(2, device="xla").sum().item())
"""


def test_ctrl_c_ends_an_endless_loop():
    with subprocess.Popen(
        [sys.executable, "-c", ENDLESS], stdout=subprocess.PIPE, text=True
    ) as run:
        try:
            assert run.stdout.readline() == "running\n"
            time.sleep(1)
            run.send_signal(signal.SIGINT)
            assert run.communicate(timeout=60)[0] == "while_loop: it was interrupted\n2.0\n"
        finally:
            run.kill()
