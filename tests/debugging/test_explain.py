"""explain(), PT_XLA_DEBUG, and the warning about recompiling."""

import linecache
import sys
import warnings

import pytest
import torch
from support import executions, run_python, settle
from support.fresh import in_fresh_process, run_fresh
from torch import nn

import torch_pjrt
import torch_xla.core.xla_model as xm
from torch_xla.distributed.parallel_loader import MpDeviceLoader


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).to("xla")


def findings(kind, work):
    """Each finding's message, and the code on the line that it is about."""
    with torch_pjrt.explain(quiet=True) as explanation:
        work()
    chosen = [finding for finding in explanation.findings if finding.kind == kind]
    assert all(f"{finding.file}:{finding.line}" in finding.message for finding in chosen)
    return [(f.message, linecache.getline(f.file, f.line).strip()) for f in chosen]


def test_each_cut_has_its_cause_and_line():
    weight = nn.Parameter(ones(2))
    optimizer = torch.optim.SGD([weight])
    optimizer.step()  # From here on, the loop does not sync before its steps.

    def work():
        weight.sum().backward()
        optimizer.step()
        str(weight * 2)
        kept = weight + 1
        xm.mark_step()
        for _ in MpDeviceLoader([0], "xla"):
            kept = kept * 2

    assert [
        (message.split("because ")[1].split(" at ")[0], code)
        for message, code in findings("cut", work)
    ] == [
        ("the optimizer stepped", "optimizer.step()"),
        ("the host read a tensor of float32[2]", "str(weight * 2)"),
        ("sync() was called", "xm.mark_step()"),
        ("the loader went on to the next batch", 'for _ in MpDeviceLoader([0], "xla"):'),
    ]


def test_a_tape_that_grows_too_long_says_so():
    def work():
        x = ones(1)
        x.add_(1)
        for _ in range(18_000):
            x.neg()

    assert [code for message, code in findings("cut", work) if "too many ops" in message] == [
        "x.neg()"
    ]


@pytest.mark.filterwarnings("ignore:.*has no xla lowering")
def test_a_fallback_names_its_op_and_line_and_is_the_cuts_cause():
    def work():
        torch.special.airy_ai(ones(2) + 1)

    ((message, code),) = findings("fallback", work)
    assert (message.split()[0], code) == (
        "aten::special_airy_ai",
        "torch.special.airy_ai(ones(2) + 1)",
    )
    assert "because aten::special_airy_ai runs on the CPU" in findings("cut", work)[0][0]


def variant(size=31, dtype=torch.float32, transposed=False, scale=0.5, start=0, power=2, **changes):
    """Its ops occur in no other test, so that its nearest program is its last."""
    x, other = ones(size, 6, dtype=dtype).asinh_(), ones(9, 6, dtype=dtype)
    torch_pjrt.sync()
    snapshot = x.clone() if changes.get("shared") else None
    x = x.t().contiguous().t() if transposed else x
    torch_pjrt.sync()
    first = changes.get("op", torch.cosh)(x)
    second = (first * scale + other[start]).pow(power)
    x.copy_((second if changes.get("rewired") else first).sub(second))
    extra = x.sum() if changes.get("longer") else None
    first = first if changes.get("kept") else None
    torch_pjrt.sync()
    return snapshot, extra, first


@pytest.mark.parametrize(
    ("change", "words", "code"),
    [
        (
            {"size": 32},
            "shape of operand 0 of aten::cosh at * went from [31, 6] to [32, 6]",
            "first",
        ),
        ({"dtype": torch.float64}, "dtype of operand 0 * from float32 to float64", "first"),
        ({"transposed": True}, "strides of operand 0 * from [6, 1] to [1, 31]", "first"),
        ({"op": torch.sinh}, "op 1 is aten::sinh at *, where it was aten::cosh", "first"),
        ({"power": 3}, "aten::pow at * has another fixed argument", "second"),
        ({"longer": True}, "goes on for 1 more op, from aten::sum", "extra"),
        ({"rewired": True}, "operand 0 of aten::sub at * comes from op 4, aten::pow", "x.copy_"),
        ({"kept": True}, "the result of aten::cosh at * is now kept", "first"),
        ({"shared": True}, "can no longer reuse an input's buffer", "x.copy_"),
        ({"scale": 0.25}, "a number given to aten::mul at * went from 0.5 to 0.25", "second"),
        ({"start": 2}, "the offset of operand 1 of aten::add at * went from 0 to 12", "second"),
    ],
)
def test_a_compilation_names_its_first_difference(change, words, code):
    variant()
    message, line = findings("compilation", lambda: variant(**change))[-1]
    assert all(part in message for part in words.split("*")), message
    assert line.startswith(code)


def test_of_equally_near_programs_the_latest_is_compared():
    def work():
        for size in (29, 30, 31, 32):
            ones(size).acosh().cpu()

    assert "went from [31] to [32]" in findings("compilation", work)[-1][0]


@pytest.mark.filterwarnings("ignore:.*recompiling")
def test_a_program_that_runs_again_after_many_others_is_compared():
    ones(67).atan().cpu()
    for size in range(1, 130):
        ones(size, dtype=torch.int16).neg().cpu()
    ones(67).atan().cpu()
    assert "from [67] to [68]" in findings("compilation", lambda: ones(68).atan().cpu())[0][0]


def test_a_kept_clone_of_a_gradient_is_named():
    model, kept = nn.Linear(3, 2).to("xla"), []

    def accumulate(keep):
        for _ in range(3):
            model(ones(4, 3)).sum().backward()
            torch_pjrt.sync()
            model.bias.grad.clone()
            if keep:
                kept.append(model.weight.grad.clone())

    assert findings("not donated", lambda: accumulate(keep=False)) == []
    found = findings("not donated", lambda: accumulate(keep=True))
    assert [code for _, code in found] == ["kept.append(model.weight.grad.clone())"] * 2
    backward = accumulate.__code__.co_firstlineno + 2
    assert f"float32[2, 3] was overwritten by aten::add_ at {__file__}:{backward}" in found[0][0]


def test_only_the_copies_that_still_hold_the_buffer_are_named():
    x = ones(5)
    earlier = x.clone()

    def work():
        overwritten = x.clone()
        alive = x.clone()
        overwritten.copy_(torch.zeros(5))
        x.add_(1).cpu()
        return alive

    ((message, code),) = findings("not donated", work)
    assert (code, message.count("the copy made")) == ("alive = x.clone()", 1)
    assert "while lines were not being noted" in message
    assert earlier.tolist() == [1] * 5


def test_writing_a_copy_names_its_source_but_an_out_of_place_op_is_no_finding():
    x = ones(7)

    def work():
        copy = x.clone()
        copy.add_(1).cpu()

    ((message, code),) = findings("not donated", work)
    assert ("the tensor that was copied" in message, code) == (True, "copy = x.clone()")
    assert findings("not donated", lambda: xm.all_reduce("sum", x).cpu()) == []


def test_a_change_of_dtype_prevents_donation():
    def work():
        ones(6).view(torch.int32).add_(1).cpu()

    assert "its new value is int32[6]" in findings("not donated", work)[0][0]


def test_a_line_in_an_installed_package_comes_with_the_users_own():
    read = eval(compile("lambda x: x.item()", "/site-packages/library.py", "eval"))
    line = sys._getframe().f_lineno + 1
    ((message, _),) = findings("cut", lambda: read(ones(1) + 1))
    assert message.endswith(f"library.py:1 (called from {__file__}:{line})")


def test_a_compiled_graph_is_explained_at_its_function():
    @torch.compile(backend="openxla", dynamic=False)
    def step(x):
        return x.atanh().erf()

    step(ones(3)).cpu()

    def work():
        step(ones(4)).cpu()

    ((message, code),) = findings("compilation", work)
    assert ("went from [3] to [4]" in message, code) == (
        True,
        '@torch.compile(backend="openxla", dynamic=False)',
    )


def test_blocks_nest_print_and_launch_nothing(capsys):
    with torch_pjrt.explain(quiet=True) as outer:
        (ones(1) + 1).item()
        with torch_pjrt.explain() as inner:
            (ones(1) + 1).item()
            pending = ones(1) + 1
    assert [sum(f.kind == "cut" for f in each.findings) for each in (outer, inner)] == [2, 1]
    assert (capsys.readouterr().err, executions()) == (f"{inner}\n", 2)
    assert pending.item() == 2
    settle()
    with torch_pjrt.explain(quiet=True) as empty:
        pass
    assert str(empty) == "no program was launched"


def test_pt_xla_debug_explains_a_whole_run():
    code = "import torch\nfor n in (2, 2, 3):\n    torch.ones(n).to('xla').exp().cpu()"
    lines = run_python(code, PT_XLA_DEBUG="True").stderr.splitlines()
    assert [line.split(":")[1].strip() for line in lines] == [
        *("cut", "compilation", "cut", "cut", "compilation")
    ]
    assert lines[-1].endswith("aten::exp at <string>:3 went from [2] to [3]")


def read_three():
    for size in (2, 2, 3):
        ones(size).exp().cpu()


def test_level_one_writes_only_the_cuts_that_compiled(tmp_path):
    run_fresh(read_three, {"PT_XLA_DEBUG_LEVEL": 1, "PT_XLA_DEBUG_FILE": tmp_path / "log"})
    log = (tmp_path / "log").read_text()
    assert log.count("cut:") == log.count("compilation:") == 2


@in_fresh_process()
def test_recompiling_step_after_step_warns_once_and_a_few_shapes_do_not():
    def loop(sizes):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for size in sizes:
                ones(size).exp().cpu()
        return caught

    assert loop([1, 2, 3, 4, 5, 1, 6, 7, 8, 9, 10, 1]) == []
    (warning,) = loop(range(20, 38))
    assert "recompiling step after step" in str(warning.message)
    assert "went from [26] to [27]" in str(warning.message)
    assert linecache.getline(warning.filename, warning.lineno).strip() == "ones(size).exp().cpu()"


@in_fresh_process()
def test_a_loop_of_growing_length_warns_too():
    def grow():
        for length in range(2, 12):
            x = ones(2)
            for _ in range(length):
                x = x.tanh()
            torch_pjrt.sync(wait=True)

    with pytest.warns(UserWarning, match="goes on for 1 more op"):
        grow()
