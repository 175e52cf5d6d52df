"""Helpers that every test may use."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

import torch_pjrt
from torch_pjrt import metrics, settings
from torch_xla._XLAC import _unsafe_buffer_pointer as address

__all__ = ["address"]

ROOT = Path(__file__).parents[2]
#: The one pretrained model that `make test` downloads: 90 MB.
PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
FULL = settings.flag("TORCH_PJRT_TEST_FULL")
full_only = pytest.mark.skipif(not FULL, reason="only `make test-full` has the time")


def _commit():
    found = subprocess.run(["git", "rev-parse", "--short=8", "HEAD"], cwd=ROOT, capture_output=True)
    return found.stdout.decode().strip()


#: Chooses the share of the conformance cases that runs, so that commits cover all between them.
SEED = os.environ.get("TORCH_PJRT_TEST_SEED") or _commit() or "0"


def settle():
    torch_pjrt.sync(wait=True)
    metrics.clear_counters()
    metrics.clear_metrics()


def samples(name):
    metric = metrics.metrics().get(name)
    return metric.samples if metric else 0


def executions():
    return samples("ExecuteTime")


def compilations():
    return samples("CompileTime")


def counter(name):
    return metrics.counters().get(name, 0)


def fallbacks():
    return [name for name in metrics.counters() if name.startswith("aten::")]


def on_cpu(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), tree)


def same(actual, expected, **tolerances):
    torch.testing.assert_close(on_cpu(actual), on_cpu(expected), equal_nan=True, **tolerances)


def bits(tensor):
    return (
        tensor.detach()
        .cpu()
        .clone(memory_format=torch.contiguous_format)
        .view(-1)
        .view(torch.uint8)
    )


def _status_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def resident_growth(work):
    """By how many bytes the process's resident memory grows at most, while `work` runs."""
    torch.xla.empty_cache()
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_bytes("VmRSS")
    work()
    return _status_bytes("VmHWM") - before


def run_command(command, environment=None, timeout=600, check=True):
    """A timeout terminates rather than kills, so that torchrun ends its ranks too."""
    with subprocess.Popen(
        [str(word) for word in command],
        env=os.environ | (environment or {}),
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()
            raise
    assert not check or process.returncode == 0, f"exit {process.returncode}\n{out}\n{err}"
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def run_python(code, check=True, **environment):
    return run_command([sys.executable, "-c", textwrap.dedent(code)], environment, check=check)


def torchrun(ranks, *arguments, **options):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return run_command([*launcher, *rendezvous, *arguments], **options)
