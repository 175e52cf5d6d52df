"""Exported StableHLO gives the CPU's results, here and under JAX."""

import json
import math
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import executions, run_command, same
from torch import nn
from torch.utils._pytree import tree_leaves

import torch_xla
import torch_xla.core.xla_model as xm
from torch_xla import stablehlo
from torch_xla.stablehlo import (
    StableHLOExportOptions,
    StableHLOGraphModule,
    exported_program_to_stablehlo,
)

HERE = Path(__file__).parent


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 64)
        self.layer = nn.TransformerEncoderLayer(64, 2, 64, 0, "gelu", batch_first=True)
        self.register_buffer("scale", torch.tensor(0.5), persistent=False)

    def forward(self, tokens):
        positions = torch.arange(tokens.shape[1])[:, None] * torch.tensor(0.1)
        hidden = self.layer(self.embedding(tokens) * self.scale + positions)
        return {"logits": hidden @ self.embedding.weight.t(), "best": hidden.topk(2).indices}


def vision():
    convolutions = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(True), nn.MaxPool2d(2)
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(16 * 7 * 7, 64)).eval()


def export(function, *args, **options):
    module = function if isinstance(function, nn.Module) else Calls(function)
    return exported_program_to_stablehlo(
        torch.export.export(module, args), StableHLOExportOptions(**options)
    )


def test_jax_runs_exported_models_and_pending_graphs(tmp_path):
    cases = {"language": (Language().eval(), torch.randint(11, (4, 16)))}
    cases["vision"] = (vision(), torch.randn(8, 3, 16, 16))
    for name, (model, x) in cases.items():
        torch_xla.save_torch_model_as_stablehlo(model, (x,), tmp_path / name)
    cases["pending"] = (lambda x: F.gelu(x @ x.t() / 64).asinh().sum(0), torch.randn(128, 128))
    pending = cases["pending"][0](cases["pending"][1].to("xla"))
    (tmp_path / "pending/functions").mkdir(parents=True)
    (tmp_path / "pending/functions/forward.bytecode").write_bytes(
        xm.get_stablehlo_bytecode([pending])
    )
    for name, (_, x) in cases.items():
        np.savez(tmp_path / name / "arguments.npz", x.numpy())
        program = (tmp_path / name / "functions/forward.bytecode").read_bytes()
        assert (b"custom_call" in program, b"chlo" in program) == (False, False)
    folders = [tmp_path / name for name in cases]
    run_command([sys.executable, HERE / "run_with_jax.py", *folders], {"JAX_PLATFORMS": "cpu"})
    for name, (model, x) in cases.items():
        results = map(torch.from_numpy, np.load(tmp_path / name / "results.npz").values())
        same(list(results), tree_leaves(model(x)), rtol=1e-4, atol=1e-4)


SPECIAL = "asin acos atan sinh cosh asinh acosh atanh erf erfc erfinv lgamma digamma"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_special_functions_are_written_out(dtype):
    def special(x):
        results = {name: getattr(torch, name)(x) for name in SPECIAL.split()}
        results["next"] = torch.nextafter(x, x.flip(0) + 1).where(x != 0, x)
        return results | {"trigamma": torch.polygamma(2, x.abs() + 0.5), "top": x.topk(9).values}

    edges = [0.0, 1.0, -1.0, 2.0, 1e-6, 0.9999, 1.5, 26.0, 88.0, -1e9, 1e9, math.inf, math.nan]
    x = torch.cat([torch.tensor(edges), torch.rand(200) * 2 - 1, torch.randn(200) * 4]).to(dtype)
    exported = export(special, x)
    assert "chlo." not in exported.get_stablehlo_text()
    same(exported(x), special(x))


def test_a_saved_model_loads_with_its_structure_and_its_weights(tmp_path):
    class Nested(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(3, 2, dtype=torch.bfloat16)

        def forward(self, pair, times, *, shift, unused):
            return None, {"y": self.linear(pair[0].t()) * times + shift}, pair[1][:0], 7

    model, pair = Nested(), [torch.randn(3, 4).bfloat16(), torch.ones(2, dtype=torch.bool)]
    named = {"shift": torch.ones(2), "unused": torch.ones(0)}
    stablehlo.save_as_stablehlo(torch.export.export(model, (pair, 2), named), tmp_path)
    loaded = StableHLOGraphModule.load(str(tmp_path))
    assert executions() == 0
    pair[0] = torch.randn(4, 3).bfloat16().t()
    same(
        loaded(pair, 2, **dict(reversed(named.items()))), model(pair, 2, **named), atol=0.05, rtol=0
    )
    assert loaded.get_stablehlo_bytecode() == (tmp_path / "functions/forward.bytecode").read_bytes()
    assert loaded.get_stablehlo_bytecode().startswith(b"ML\xefR")
    with pytest.raises(ValueError, match="argument 2: expected 2, with which the model was"):
        loaded(pair, 3, **named)
    with pytest.raises(ValueError, match=r"argument 0: expected .* \[3, 4\], got .* \[3, 1\]"):
        loaded([pair[0][:, :1], pair[1]], 2, **named)
    with pytest.raises(TypeError, match="expected arguments like"):
        loaded(pair, 2)


@pytest.mark.parametrize("functional", [False, True])
def test_writes_to_buffers_and_arguments_are_kept(functional):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            return self.total.add_(x.mul_(2)) + 1

    model = Counting()
    program = torch.export.export(model, (torch.ones(3),))
    exported = exported_program_to_stablehlo(
        program.run_decompositions({}) if functional else program
    )
    for _ in range(2):
        ours, theirs = torch.arange(3.0), torch.arange(3.0)
        same((exported(ours), ours), (model(theirs), theirs))


def test_a_model_on_the_device_and_its_random_numbers():
    x = torch.ones(1000).to("xla")
    exported = export(nn.Sequential(nn.PReLU(), nn.Dropout()).to("xla"), x)
    first, second = exported(x), exported(x)
    assert (first.device, set(first.tolist())) == (x.device, {0, 2})
    assert not torch.equal(first, second)


def test_options(tmp_path):
    model, x = nn.Linear(2, 2), torch.randn(5, 2)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    with pytest.warns(UserWarning, match="dynamic shapes are not exported"):
        exported = exported_program_to_stablehlo(
            program, StableHLOExportOptions(override_tracing_arguments=(x[:3],))
        )
    same(exported(x[:3]), model(x[:3]))
    exported.save(tmp_path)
    exported.save(tmp_path, StableHLOExportOptions(False, save_weights=False))
    assert {path.name for path in tmp_path.glob("*/*")} == {"forward.bytecode", "forward.meta"}
    for weightless in (
        StableHLOGraphModule.load(tmp_path),
        export(model, x[:3], export_weights=False),
    ):
        with pytest.raises(RuntimeError, match="without its weight"):
            weightless(x[:3])


def test_what_cannot_be_exported_is_named_and_harms_nothing():
    x = torch.rand(3, 3)
    with pytest.raises(RuntimeError, match=r"(?s)cannot run an op on the CPU.*igamma"):
        export(torch.igamma, x, x)
    with pytest.raises(TypeError, match=r"torch\.export, got Linear"):
        exported_program_to_stablehlo(nn.Linear(1, 1))
    same(x.to("xla") + 1, x + 1)


def test_the_first_format_still_loads():
    loaded = StableHLOGraphModule.load(HERE / "export_format_1")
    same(loaded(torch.tensor([[1.0, 2.0]])), torch.tensor([[5.5, 11.5]]))


def test_a_later_format_or_a_damaged_file_is_refused(tmp_path):
    folder = shutil.copytree(HERE / "export_format_1", tmp_path / "copy")
    weight, meta = folder / "data/weight", folder / "functions/forward.meta"
    weight.write_bytes(weight.read_bytes()[:-3])
    with pytest.raises(ValueError, match="weight is damaged"):
        StableHLOGraphModule.load(folder)
    meta.write_text(json.dumps(json.loads(meta.read_text()) | {"torch_pjrt_format": 2}))
    with pytest.raises(ValueError, match="its format is 2, and this release reads up to 1"):
        StableHLOGraphModule.load(folder)


class Factorization(torch.nn.Module):
    def forward(self, x):
        return tuple(torch.linalg.qr(x / 3.0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("shape", [(2, 5, 3), (3, 5)])
def test_an_export_has_only_portable_ops_and_no_needless_float64(tmp_path, shape, dtype):
    x = torch.randn(shape, dtype=dtype)
    exported = stablehlo.exported_program_to_stablehlo(torch.export.export(Factorization(), (x,)))
    options = stablehlo.StableHLOExportOptions(include_human_readable_text=False)
    exported.save(tmp_path, options)
    loaded = stablehlo.StableHLOGraphModule.load(tmp_path)
    text = loaded.get_stablehlo_text()
    assert "stablehlo.while" in text
    assert not any(word in text for word in ("custom_call", "f64", "barrier"))
    same(tuple(loaded(x)), tuple(Factorization()(x)))
