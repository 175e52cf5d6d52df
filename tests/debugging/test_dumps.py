"""XLA_SAVE_TENSORS_FILE, in each format."""

import gzip
import json
import math
import os
import re
import runpy
import struct
import sys

import pytest
import torch
from support import ROOT, run_command, same
from support.fresh import in_fresh_process, run_fresh
from support.ranks import on_ranks

import torch_pjrt
from torch_pjrt import ranks


def update_twice():
    weight, x = torch.ones(2, 3).to("xla"), torch.ones(2, 3).to("xla")
    for _ in range(2):
        weight.add_(x.tanh())
        torch_pjrt.sync()
    same(weight, 1 + 2 * torch.ones(2, 3).tanh())


LINE = update_twice.__code__.co_firstlineno + 3


@pytest.mark.parametrize(
    ("kind", "body", "source_line"),
    [
        (
            "text",
            r"%3 = f32\[2,3\] aten::add_\(%1, %2\).*ROOT=0",
            f"update_twice@{__file__}:{LINE}",
        ),
        ("dot", r"digraph(?s:.*)input1 -> output0 \[style=dashed", f'{__file__}:{LINE}"]'),
        ("stablehlo", r"%1: tensor<2x3xf32> \{tf.aliasing_output = 0", f'"{__file__}":{LINE}:0'),
        ("hlo", r"HloModule.*input_output_alias=\{ \{\}: \(1,(?s:.*) tanh\(", f"line={LINE}"),
    ],
    ids=["text", "dot", "stablehlo", "hlo"],
)
def test_a_program_is_written_once_with_its_aliases(tmp_path, kind, body, source_line):
    dumps = []
    for lines in ("0", "1"):
        variable = "XLA_HLO_DEBUG" if "hlo" in kind else "XLA_IR_DEBUG"
        settings = {"XLA_SAVE_TENSORS_FILE": tmp_path / lines, "XLA_SAVE_TENSORS_FMT": kind}
        run_fresh(update_twice, settings | {variable: lines})
        dumps.append((tmp_path / lines).read_text())
    for dump in dumps:
        assert "// input 1 is aliased to output 0: float32[2, 3] from aten::add" in dump
        assert len(re.findall(body, dump)) == dump.count("// again: program 1") == 1
    assert [source_line in dump for dump in dumps] == [False, True]


@in_fresh_process(XLA_SAVE_TENSORS_FMT="hlo", TORCH_PJRT_COMPILE_OPTIONS="no_such_option=1")
def test_a_program_that_fails_to_compile_is_written_too(tmp_path):
    os.environ["XLA_SAVE_TENSORS_FILE"] = str(tmp_path / "dump")
    with pytest.raises(RuntimeError, match="no_such_option"):
        torch.ones(2, device="xla").tanh().cpu()
    assert re.search("failed to compile(?s:.*)stablehlo.tanh", (tmp_path / "dump").read_text())


@in_fresh_process(XLA_HLO_DEBUG="1")
def test_any_file_name_can_be_a_source_line():
    code = compile("torch.ones(2, device='xla').sum().item()", 'odd "name"\\\né.py', "eval")
    assert eval(code) == 2


def test_the_classifiers_dump_shows_every_gradient_aliased(tmp_path):
    for split, count in [("train", 128), ("t10k", 2)]:
        for kind, shape in [("images-idx3", (count, 28, 28)), ("labels-idx1", (count,))]:
            header = struct.pack(f">{len(shape) + 1}I", 0x800 + len(shape), *shape)
            data = header + torch.randint(10, shape, dtype=torch.uint8).numpy().tobytes()
            (tmp_path / f"{split}-{kind}-ubyte.gz").write_bytes(gzip.compress(data))
    script = ROOT / "examples" / "train_mnist.py"
    command = [sys.executable, script, "--data", tmp_path, "--accumulate=4", "--epochs=1"]
    settings = {"XLA_SAVE_TENSORS_FILE": str(tmp_path / "dump"), "XLA_IR_DEBUG": "1"}
    run_command(command, settings | {"CPU_NUM_DEVICES": "1"})
    lines = script.read_text().splitlines()
    backward = next(number for number, line in enumerate(lines, 1) if ".backward()" in line)
    gradients = sorted(p.numel() for p in runpy.run_path(script)["build_model"]().parameters())
    dump = (tmp_path / "dump").read_text()
    _, accumulating, _ = [text for text in dump.split("\n\n") if "convolution_backward" in text]
    shapes = re.findall(rf"aliased.*float32(.*) from aten::add_ at .*:{backward}\n", accumulating)
    assert sorted(math.prod(json.loads(shape)) for shape in shapes) == gradients
    assert "not donated" not in accumulating


@on_ranks(2, backend=None)
def test_each_rank_has_a_file_of_its_own(tmp_path):
    os.environ["XLA_SAVE_TENSORS_FILE"] = str(tmp_path / "dump")
    rank = ranks.rank()
    torch.ones(rank + 2, device="xla").cpu()
    assert f"f32[{rank + 2}]" in (tmp_path / ("dump", "dump.1")[rank]).read_text()
