"""Saving, moving nested data, checkpointing, and the small helpers of PyTorch/XLA's scripts."""

import collections
import gc
import io
import re
import socket
import sys
import time
import types
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from support import executions, same
from torch import nn

import torch_xla.core.xla_model as xm
import torch_xla.utils.utils as xu
from torch_xla.test import test_utils
from torch_xla.utils import dlpack, serialization
from torch_xla.utils.checkpoint import checkpoint


def test_save_writes_cpu_tensors_and_keeps_ties():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2)).to("xla")
    model[1].weight = model[0].weight
    file = io.BytesIO()
    xm.save({"state": model.state_dict(), "live": [model[0].bias], "step": 3}, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    state, (bias,) = loaded["state"], loaded["live"]
    assert all(tensor.is_cpu for tensor in [*state.values(), bias])
    assert (type(bias), loaded["step"]) == (nn.Parameter, 3)
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
    assert state._metadata == model.state_dict()._metadata
    same(state, model.state_dict())


def test_a_whole_model_is_saved_and_left_on_its_device(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2)).to("xla")
    xm.save(model, tmp_path / "model")
    loaded = torch.load(tmp_path / "model", weights_only=False)
    assert (loaded[0].weight.is_cpu, model[0].weight.is_xla) == (True, True)
    same(loaded.state_dict(), model.state_dict())


def test_serialization_writes_a_file_for_each_tensor(tmp_path):
    path, x = tmp_path / "saved", torch.arange(4.0).to("xla")
    serialization.save([x, x + 1, x + 2], path)
    serialization.save({"a": x * 2, "b": (x, "text", torch.ones(1))}, str(path))
    assert sorted(p.name for p in Path(f"{path}.tensors").iterdir()) == [
        "tensor_0.pt",
        "tensor_1.pt",
    ]
    loaded = serialization.load(path)
    assert (loaded["a"].is_cpu, loaded["b"][1]) == (True, "text")
    same([loaded["a"], loaded["b"][0]], [x * 2, x])


class Pair(xu.DataWrapper):
    def __init__(self, moved, left):
        self.moved, self.left = moved, left

    def get_tensors(self):
        return [self.moved]

    def from_tensors(self, tensors):
        return Pair(tensors[0], self.left)


def test_nested_data_goes_to_the_device_and_back_out_of_place():
    x = torch.arange(3.0)
    record = types.SimpleNamespace(x=x, name="n")
    record.itself = record
    data = collections.UserDict(a=[x, record], b=Pair(x, x))
    moved = xm.send_cpu_data_to_device(data, "xla")
    assert moved["a"][0] is moved["a"][1].x is moved["b"].moved
    assert (type(moved), moved["a"][0].is_xla, moved["b"].left.is_cpu) == (type(data), True, True)
    assert data["a"][0] is record.x is x
    assert xm._maybe_convert_to_cpu(moved, convert=False) is moved
    assert torch.equal(xm._maybe_convert_to_cpu(moved)["a"][1].x, x)
    assert [t.is_xla for t in xm.send_cpu_data_to_device(x, "xla")] == [True]


def test_moving_data_leaves_no_reference_behind():
    gc.disable()
    try:
        (moved,) = xm.send_cpu_data_to_device([torch.ones(1)], "xla")
        reference = weakref.ref(moved)
        del moved
        assert reference() is None
    finally:
        gc.enable()


def test_not_converting_still_launches_the_work():
    x = torch.ones(2, device="xla")
    xm._maybe_convert_to_cpu([x], convert=False)
    assert executions() == 1


def test_checkpoint_recomputes_with_the_same_dropout():
    layer, calls = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5)).to("xla"), []
    layer.register_forward_pre_hook(lambda *_: calls.append(1))
    optimizer = torch.optim.SGD(layer.parameters())

    def gradients(run):
        torch.manual_seed(1)
        optimizer.zero_grad()
        run(torch.ones(4, 8, device="xla", requires_grad=True)).square().sum().backward()
        return xm._fetch_gradients(optimizer)

    same(gradients(lambda x: checkpoint(layer, x, preserve_rng_state=True)), gradients(layer))
    assert len(calls) == 3
    for bad in ({"use_reentrant": False}, {"debug": True}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            checkpoint(layer, torch.ones(8), **bad)


def test_dlpack_copies_both_ways():
    array = np.arange(6.0).reshape(2, 3)
    doubled = dlpack.from_dlpack(array).t() * 2
    assert doubled.is_xla
    same(torch.from_dlpack(dlpack.to_dlpack(doubled)), torch.tensor(array.T * 2))
    same(dlpack.from_dlpack(dlpack.to_dlpack(doubled)), dlpack.from_dlpack(doubled))


def test_the_rate_is_smoothed_and_the_global_rate_is_not():
    with mock.patch.object(time, "perf_counter", side_effect=[0, 1, 3, 4]):
        tracker = xm.RateTracker()
        tracker.add(10)
        assert tracker.rate() == 10
        tracker.add(40)
        assert tracker.rate() == pytest.approx(0.4 * 10 + 0.6 * 20)
        assert tracker.global_rate() == 12.5


def test_variables_are_parsed(monkeypatch):
    for value, expected in [("2", True), ("True", True), ("0", False), ("-1", False)]:
        monkeypatch.setenv("OPTION", value)
        assert xu.check_env_flag("OPTION") is xu.getenv_as("OPTION", bool) is expected
    assert (xu.getenv_as("OPTION", float), xu.getenv_as("ABSENT", int, 4)) == (-1, 4)
    assert (xu.check_env_flag("ABSENT"), xu.check_env_flag("ABSENT", "true")) == (False, True)
    monkeypatch.setenv("OPTION", "many")
    for kind in (int, bool):
        with pytest.raises(ValueError, match=r"OPTION must be.*many"):
            xu.getenv_as("OPTION", kind)


def test_the_small_helpers(capsys):
    seen, data = [], {"a": [1, "x"], "b": (2,)}
    xu.for_each_instance(data, lambda item: type(item) is int, seen.append)
    assert seen == [1, 2]
    assert xu.for_each_instance_rewrite(data, lambda item: item == 2, str)["b"] == ("2",)
    assert (xu.as_list(1), xu.as_list(seen)) == ([1], seen)
    lazy = xu.LazyProperty(seen.pop)
    assert (len(seen), lazy.value, lazy.value) == (2, 2, 2)
    ports = xu.get_free_tcp_ports(3)
    socket.create_server(("127.0.0.1", ports[0])).close()
    assert len(set(ports)) == 3
    folder = xu.TmpFolder()
    assert (path := Path(folder.name)).is_dir()
    del folder
    assert not path.exists()
    with xu.TimedScope("took "):
        xu.eprint("working")
    with xu.TimedScope("failed ") as scope:
        scope.set_error("reason")
    assert re.fullmatch(r"working\ntook \d+\.\d{3}ms\n", capsys.readouterr().err)


def test_progress_lines_and_summaries(capsys):
    board = mock.Mock()
    with mock.patch.dict(sys.modules, tensorboardX=board):
        writer = test_utils.get_summary_writer("logs")
    board.SummaryWriter.assert_called_once_with(log_dir="logs")
    loss = torch.tensor(0.5).to("xla") * 1
    test_utils.print_training_update(loss.device, 7, loss, 10, 12.345, 2, writer)
    test_utils.print_test_update(loss.device, 98.765)
    xm.master_print("year", test_utils.now("%Y"))
    assert re.sub(r"\d\d:\d\d:\d\d", "T", capsys.readouterr().out).splitlines() == [
        "| Training Device=xla:0/0 Epoch=2 Step=7 Loss=0.50000 Rate=10.00 GlobalRate=12.35 Time=T",
        "| Test Device=xla:0/0 Accuracy=98.77 Time=T",
        f"year {time.strftime('%Y')}",
    ]
    for each in (writer, test_utils.get_summary_writer(None)):
        test_utils.write_to_summary(each, 3, {"accuracy": 9}, write_xla_metrics=True)
        test_utils.close_summary_writer(each)
    for scalar in [("examples/sec", 10, None), ("accuracy", 9, 3), ("xla::mul__Value", 1, 3)]:
        writer.add_scalar.assert_any_call(*scalar)
    writer.close.assert_called_once()
