"""Programs compiled by one process serve the next, unless anything about them is in doubt."""

import os
import shutil
import time

import pytest
import torch
from support import address, compilations, counter, same
from support.fresh import in_fresh_process, run_fresh
from support.ranks import run_ranks

import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_pjrt import metrics


def work(sizes=(3, 4), folder=None):
    """Returns the compilations, and the hits and misses on disk."""
    if folder:
        xr.initialize_cache(folder)
    for size in sizes:
        x = torch.arange(float(size))
        total = xm.all_reduce("sum", x.to("xla").mul_(2).exp_())
        same(total, (x * 2).exp() * xr.world_size())
    return compilations(), counter("PersistentCacheHit"), counter("PersistentCacheMiss")


def run(folder, sizes=(3, 4), **environment):
    return run_fresh(work, {"XLA_PERSISTENT_CACHE_PATH": folder, **environment}, sizes=sizes)


def entries(folder):
    return sorted(folder.glob("*.xla-program"))


def test_a_warm_cache_compiles_nothing_and_ranks_can_share_it(tmp_path):
    run_ranks(2, work, backend=None, folder=tmp_path / "new")
    assert run_ranks(2, work, backend=None, folder=tmp_path / "new") == [(0, 2, 0)] * 2
    assert entries(tmp_path / "new") == sorted((tmp_path / "new").iterdir())


def convolve():
    x = torch.randn(8, 16, 32, 32)
    weight, there = torch.randn(16, 16, 3, 3) / 12, x.to("xla")
    before = address(there)
    there.add_(torch.conv2d(there.tanh(), weight.to("xla"), padding=1).flip(0))
    same(there, x + torch.conv2d(x.tanh(), weight, padding=1).flip(0), atol=1e-4, rtol=1e-4)
    return compilations(), address(there) == before, metrics.metrics()["ScratchBytes"].total


def test_a_loaded_program_calls_kernels_donates_and_knows_its_scratch(tmp_path):
    cold, warm = (run_fresh(convolve, {"XLA_PERSISTENT_CACHE_PATH": tmp_path}) for _ in range(2))
    assert (cold[:2], warm[:2]) == ((1, True), (0, True))
    assert warm[2] == cold[2] > 0


def test_damaged_and_foreign_entries_are_compiled_again(tmp_path):
    sizes = (3, 4, 5, 6, 7)
    assert run(tmp_path, sizes) == (5, 0, 5)
    intact, foreign, flipped, truncated, empty = entries(tmp_path)
    shutil.copy(intact, foreign)
    data = bytearray(flipped.read_bytes())
    data[-100] ^= 1
    flipped.write_bytes(data)
    os.truncate(truncated, truncated.stat().st_size - 1)
    os.truncate(empty, 0)
    assert run(tmp_path, sizes) == (4, 1, 4)
    assert run(tmp_path, sizes) == (0, 5, 0)


def test_options_and_flags_are_part_of_the_key(tmp_path):
    run(tmp_path, [3])
    assert run(tmp_path, [3], TORCH_PJRT_COMPILE_OPTIONS="xla_cpu_max_isa=AVX") == (1, 0, 1)
    assert run(tmp_path, [3], XLA_FLAGS="--xla_cpu_max_isa=AVX") == (1, 0, 1)


def test_a_read_only_cache_is_left_as_it_is(tmp_path):
    run(tmp_path, [3])
    before = [(path, path.stat().st_mtime_ns) for path in tmp_path.iterdir()]
    assert run(tmp_path, XLA_PERSISTENT_CACHE_READ_ONLY="true") == (1, 1, 1)
    assert [(path, path.stat().st_mtime_ns) for path in tmp_path.iterdir()] == before


def test_the_oldest_entries_and_abandoned_writes_go_and_other_files_stay(tmp_path):
    ages = {"a.xla-program": 3, "b.xla-program": 2, "dead.xla-partial": 1, "notes.txt": 9}
    for name, days in (ages | {"live.xla-partial": 0}).items():
        (tmp_path / name).write_bytes(bytes(600_000))
        os.utime(tmp_path / name, (time.time() - days * 86400,) * 2)
    before = {path.name for path in tmp_path.iterdir()}
    run(tmp_path, [3], TORCH_PJRT_PERSISTENT_CACHE_MB=1)
    assert before - {path.name for path in tmp_path.iterdir()} == {
        "a.xla-program",
        "dead.xla-partial",
    }
    assert len(entries(tmp_path)) == 2


@in_fresh_process()
def test_the_cache_may_be_set_until_the_first_compilation(tmp_path):
    torch.ones(1).to("xla")
    assert work([3], tmp_path / "cache") == (1, 0, 1)
    assert len(entries(tmp_path / "cache")) == xr.get_num_cached_compilation_graph() == 1
    with pytest.raises(AssertionError, match="before the first program"):
        xr.initialize_cache(tmp_path)
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").write_text("no longer a folder")
    with pytest.warns(UserWarning, match="could not be saved"):
        work([4])
