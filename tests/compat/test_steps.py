"""torch_xla.compile, eager mode, and the calls that look at or launch pending work."""

import gc
import re

import pytest
import torch
from support import compilations, counter, executions, run_python, same, samples, settle

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
from torch_xla import _XLAC, experimental
from torch_xla.debug.metrics_compare_utils import parse_metrics_report


def ones(*shape):
    return torch.ones(shape).to("xla")


def test_compile_makes_one_program_of_a_step_with_two_optimizers():
    weights = [torch.nn.Parameter(ones(3)) for _ in range(2)]
    optimizers = [torch.optim.SGD([weight], lr=0.25) for weight in weights]

    @torch_xla.compile
    def train(factor):
        (weights[0] + weights[1] * factor).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.step()
        return "result"

    assert (train(2), train.__name__) == ("result", "train")
    assert (executions(), counter("MarkStep")) == (1, 2)
    same(weights, [torch.full((3,), 0.5), torch.zeros(3)])


@pytest.mark.parametrize("region", [torch_xla.compile, torch_xla.step])
def test_a_region_syncs_at_both_ends_even_after_an_exception(region):
    x = ones(2) + 1
    with pytest.raises(KeyError), region():
        raise KeyError(x.mul_(2))
    assert (executions(), counter("MarkStep")) == (2, 2)
    same(x, torch.full((2,), 4.0))


@pytest.mark.parametrize("interrupt", [torch.Tensor.cpu, lambda _: torch_xla.sync()])
def test_full_graph_refuses_to_end_the_program_and_loses_nothing(interrupt):
    x, computed = ones(2), ones(1)

    @torch_xla.compile(full_graph=True)
    def step():
        computed.item()
        interrupt(x.add_(1))

    with pytest.raises(RuntimeError, match=r"full_graph.*because (the host read|sync)"):
        step()
    same(x + 1, torch.full((2,), 3.0))


def test_max_different_graphs_counts_shapes_and_ops_but_not_numbers():
    step = torch_xla.compile(lambda x, scale: x * scale, name="scaled", max_different_graphs=2)
    for size, scale in [(2, 1.5), (2, 2.5), (3, 1.5), (2, 3.5)]:
        same(step(ones(size), scale), torch.full((size,), scale))
    with pytest.raises(RuntimeError, match=r"scaled.*max_different_graphs=2"):
        step(ones(4), 1.5)

    def in_block(op):
        with torch_xla.compile(max_different_graphs=1):
            return op(ones(2))

    in_block(torch.neg)
    in_block(torch.neg)
    with pytest.raises(RuntimeError, match="max_different_graphs=1"):
        in_block(torch.exp)


def test_eager_mode_runs_each_op_at_once_except_inside_compile():
    x = ones(61)
    with experimental.eager_mode_context(True) as before:
        assert (before, experimental.is_eager_mode()) == (False, True)
        y = (x * 3).exp()
        assert (samples("EagerOpExecuteTime"), executions()) == (2, 0)
        assert samples("EagerOpCompileTime") > 0 == compilations()
        z = torch_xla.compile(lambda: (y * 2).log())()
        assert (samples("EagerOpExecuteTime"), executions()) == (2, 1)
        assert experimental.is_eager_mode()
        experimental.eager_mode(False)
        assert not experimental.is_eager_mode()
    same(z, (torch.full((61,), 3.0).exp() * 2).log())


def test_training_in_eager_mode_follows_the_cpu():
    def train(device):
        weight = torch.nn.Parameter(torch.linspace(0, 1, 4).to(device))
        optimizer = torch.optim.SGD([weight], lr=0.1)
        for _ in range(3):
            (weight * weight).sum().backward()
            optimizer.step()
        return weight

    with experimental.eager_mode_context(True):
        same(train("xla"), train("cpu"))
    assert executions() == 0


def test_a_closure_that_fails_in_the_background_fails_the_run():
    code = """
        import torch_xla.core.xla_model as xm
        xm.add_step_closure(lambda: 1 / 0, run_async=True)
        xm.mark_step()
    """
    done = run_python(code, check=False)
    assert (done.returncode, "ZeroDivisionError" in done.stderr) == (1, True)


def test_unlazy_and_sync_multi_launch_only_when_their_tensors_need_it():
    computed, pending = ones(2), ones(2) * 2
    xm.unlazy([computed])
    assert "State: pending" in _XLAC._get_xla_tensor_debug_info(pending)
    _XLAC._xla_sync_multi([pending], devices=[])
    assert "State: computed" in _XLAC._get_xla_tensor_debug_info(pending)
    assert (executions(), counter("MarkStep")) == (1, 0)


def test_warming_up_compiles_what_the_sync_then_runs():
    x = ones(37)
    x.mul_(3).tanh_()
    _XLAC._xla_warm_up_cache([x], [])
    assert (compilations(), executions()) == (1, 0)
    same(x, torch.full((37,), 3.0).tanh())
    assert (compilations(), executions(), counter("DonatedInputs")) == (1, 1, 1)


def test_clearing_pending_work_spoils_only_what_it_would_have_written():
    kept = ones(2)
    lost = kept + 1
    _XLAC._clear_pending_irs("xla:0")
    torch_xla.sync(wait=True)
    assert executions() == 0
    with pytest.raises(RuntimeError, match="discarded"):
        lost.cpu()
    same(kept * 2, torch.full((2,), 2.0))


def test_a_pending_collective_cannot_be_cleared():
    total = xm.all_reduce("sum", ones(2))
    with pytest.raises(RuntimeError, match="collective"):
        _XLAC._clear_pending_irs("xla:0")
    same(total, torch.ones(2))


def test_pending_graphs_show_what_the_tensors_need_and_run_nothing():
    x = ones(2, 3)
    wanted, other = (x @ x.t()).tanh(), x.exp()
    text, hlo = _XLAC._get_xla_tensors_text([wanted]), _XLAC._get_xla_tensors_hlo([wanted])
    assert re.findall(r"\w+::\w+", text) == ["xla::device_data", "aten::mm", "aten::tanh"]
    assert "aten::mm(%0, %0 as f32[3,2] strides [1, 3])" in text
    assert hlo.startswith("HloModule")
    assert re.search(r"f32\[2,2\]\S* dot\(", hlo)
    assert "exponential" not in hlo + xm.get_stablehlo([wanted])
    assert "stablehlo.exponential" in xm.get_stablehlo()
    assert b"stablehlo.dot_general" in xm.get_stablehlo_bytecode([wanted])
    assert (executions(), compilations()) == (0, 0)
    same(other, torch.ones(2, 3).exp())
    assert re.findall(r"\w+::\w+", _XLAC._get_xla_tensors_text([other])) == ["xla::device_data"]
    assert "parameter(0)" in _XLAC._get_xla_tensors_hlo(
        [other, other, torch.empty(2, device="xla")]
    )


def test_the_graph_hash_follows_the_graph_and_not_the_data():
    graphs = [ones(2).exp(), torch.zeros(2).to("xla").exp(), ones(3).exp(), ones(2).neg()]
    hashes = [_XLAC._get_graph_hash([tensor]) for tensor in graphs]
    assert (hashes[0], len(set(hashes))) == (hashes[1], 3)


def test_an_optimization_barrier_keeps_the_values_and_is_in_the_graph():
    x = ones(3) * 2
    xm.optimization_barrier_([x])
    assert "optimization_barrier" in xm.get_stablehlo([x])
    same(x, torch.full((3,), 2.0))


def test_tensor_ids_and_donation_marks_belong_to_the_storage():
    x, y = ones(2), ones(2)
    ids = [_XLAC._xla_get_tensor_id(t) for t in (x, x.detach(), y, x.clone())]
    assert (ids[0], len(set(ids))) == (ids[1], 3)
    assert _XLAC._set_buffer_donation(x, True)
    assert [_XLAC._get_buffer_donation(t) for t in (x.detach(), y)] == [True, False]
    assert _XLAC._unsafe_buffer_pointer(x) != _XLAC._unsafe_buffer_pointer(y)
    with pytest.raises(RuntimeError, match="expected an xla tensor"):
        _XLAC._xla_get_tensor_id(torch.ones(1))


def test_objects_are_counted():
    x = ones(41)
    gc.collect()
    settle()
    (x * 2).cosh().cpu()
    names = ("CreateXlaTensor", "DestroyXlaTensor", "CreateCompileHandles", "CreateDataHandles")
    assert [counter(name) for name in names] == [2, 2, 1, 1]
    met.clear_counters()
    assert (met.counter_names(), executions()) == ([], 1)
    met.clear_metrics()
    assert met.metric_names() == _XLAC._get_executed_fallback_ops() == []


def test_a_report_parses_back_to_the_metrics():
    (ones(1024) + 1).cpu()
    points = parse_metrics_report(_XLAC._xla_metrics_report())
    seconds = met.metric_data("ExecuteTime")[1] / 1e9
    assert points["ExecuteTime__Accumulator_sec"] == pytest.approx(seconds)
    assert points["ExecuteTime__Percentile_99_sec"] == pytest.approx(seconds)
    assert (points["ExecuteTime__TotalSamples"], points["xla::add__Value"]) == (1, 1)
    assert points["OutboundData__Accumulator_mb"] == pytest.approx(0.004)
    report = "Metric: T\n  TotalSamples: 2\n  Accumulator: 01m02s003ms004.000us\n"
    assert parse_metrics_report(report)["T__Accumulator_sec"] == pytest.approx(62.003004)
    assert parse_metrics_report(report, dehumanize=False)["T__TotalSamples"] == "2"
