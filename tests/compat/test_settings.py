"""Environment variables."""

import pytest
import torch
from support import address, counter, run_python, same
from support.fresh import in_fresh_process

import torch_pjrt
import torch_xla
import torch_xla.runtime as xr
from torch_pjrt import _C, plugin, settings
from torch_xla.debug.metrics_compare_utils import parse_metrics_report


def test_flags_take_the_usual_spellings_in_any_case(monkeypatch):
    for words, expected in [("1 true TRUE Yes y On", True), ("0 False NO n off", False)]:
        for word in words.split():
            monkeypatch.setenv("XLA_IR_DEBUG", f" {word}")
            assert settings.ir_source_lines() is expected
    monkeypatch.setenv("XLA_SAVE_TENSORS_FMT", "StableHLO")
    monkeypatch.setenv("LOCAL_RANK", "-1")
    assert (settings.graph_format(), xr.local_ordinal()) == ("stablehlo", 0)


@pytest.mark.parametrize(
    ("name", "value", "accepted"),
    [
        ("PT_XLA_DEBUG", "2", "one of 1, true"),
        ("XLA_USE_BF16", "maybe", "one of 1, true"),
        ("XLA_SAVE_TENSORS_FMT", "svg", "text, hlo, stablehlo, dot"),
        ("CPU_NUM_DEVICES", "0", "at least 1"),
        ("PT_XLA_DEBUG_LEVEL", "1.5", "an integer"),
        ("XLA_SAVE_TENSORS_FILE", "/no/such/folder/graphs", "can be written"),
        ("XLA_PERSISTENT_CACHE_PATH", "/dev/null/cache", "writable folder"),
    ],
)
def test_a_bad_value_names_the_variable_and_what_it_accepts(monkeypatch, name, value, accepted):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name}.*{accepted}.*{value}"):
        plugin.choose()


def test_what_cannot_be_honoured_is_not_passed_over(monkeypatch):
    monkeypatch.setenv("XLA_DOWNCAST_BF16", "1")
    with pytest.warns(UserWarning, match="XLA_DOWNCAST_BF16 has no effect"):
        plugin.choose()


def test_without_a_default_the_device_must_be_named(monkeypatch):
    monkeypatch.delenv("PJRT_DEVICE", raising=False)
    monkeypatch.setenv("PJRT_SELECT_DEFAULT_DEVICE", "0")
    assert xr.device_type() is None
    with pytest.raises(RuntimeError, match="set PJRT_DEVICE"):
        plugin.choose()


def test_sync_waits_on_request(monkeypatch):
    monkeypatch.setenv("XLA_SYNC_WAIT", "1")
    x = torch.ones(47, device="xla").sinh()
    torch_xla.sync()
    assert _C.state_of(x) == "computed"


def test_each_sync_appends_the_metrics(monkeypatch, tmp_path):
    monkeypatch.setenv("XLA_METRICS_FILE", str(tmp_path / "metrics"))
    for _ in range(2):
        torch_xla.sync()
    reports = (tmp_path / "metrics").read_text().split("[MetricsData")[1:]
    assert [parse_metrics_report(report)["MarkStep__Value"] for report in reports] == [1, 2]


@in_fresh_process(XLA_ENABLE_PARAM_ALIASING="off")
def test_donation_can_be_turned_off():
    x = torch.ones(4).to("xla")
    before = address(x)
    with torch_pjrt.explain(quiet=True) as explanation:
        assert address(x.add_(1)) != before
    assert "XLA_ENABLE_PARAM_ALIASING has turned donation off" in str(explanation)
    assert counter("DonatedInputs") == 0
    same(x, torch.full((4,), 2.0))


def test_a_run_can_start_in_eager_mode():
    code = "import torch_xla; print(torch_xla.experimental.is_eager_mode())"
    assert run_python(code, XLA_USE_EAGER_DEBUG_MODE="yes").stdout == "True\n"
