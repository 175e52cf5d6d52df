"""Memory figures, limits, checkpointing, and bounded caches."""

from pathlib import Path

import pytest
import torch
from support import run_python, same, settle
from torch import nn
from torch.utils.checkpoint import checkpoint

MIB = 2**20


def test_the_figures_follow_the_tensors():
    before = torch.xla.memory_allocated()
    torch.xla.reset_peak_memory_stats()
    x = torch.ones(MIB, device="xla")
    for _ in range(2):
        x += 1
        torch.xla.synchronize()
    assert torch.xla.memory_allocated() == before + 4 * MIB
    del x
    assert (torch.xla.memory_allocated(), torch.xla.max_memory_allocated()) == (
        before,
        before + 4 * MIB,
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.new_empty(2**45),
        lambda x: x[:1].expand(2**45) + 1,
        lambda x: torch.outer(x.repeat(2**20), x.repeat(2**20)),
    ],
)
def test_a_tensor_that_could_never_fit_raises_at_the_call(make):
    x = torch.ones(4, device="xla") + 1
    with pytest.raises(torch.OutOfMemoryError):
        make(x)
    same(x, torch.full((4,), 2.0))


@pytest.mark.parametrize(
    ("reentrant", "backend"), [(False, None), (True, None), (False, "openxla")]
)
def test_checkpointing_saves_memory_and_keeps_the_dropout(reentrant, backend):
    def block():
        return nn.Sequential(nn.Linear(32, 512), nn.Tanh(), nn.Dropout(), nn.Linear(512, 32))

    blocks = nn.ModuleList(block() for _ in range(8)).to("xla")
    x = torch.randn(1024, 32).to("xla").requires_grad_()

    def step(wrap):
        def forward(y):
            for each in blocks:
                y = y + wrap(each, y)
            return y.square().mean()

        settle()
        torch.manual_seed(1)
        torch.xla.reset_peak_memory_stats()
        loss = (torch.compile(forward, backend=backend) if backend else forward)(x)
        x.grad = None
        blocks.zero_grad()
        loss.backward()
        torch.xla.synchronize()
        return torch.xla.max_memory_allocated() - torch.xla.memory_allocated(), x.grad

    plain, expected = step(lambda each, y: each(y))
    saving, actual = step(lambda each, y: checkpoint(each, y, use_reentrant=reentrant))
    same(actual, expected)
    assert saving < plain / 2


def test_a_long_run_without_a_sync_has_bounded_memory():
    run_python(
        """
        import resource, torch
        x, peaks = torch.zeros(8, dtype=torch.int64, device="xla"), []
        for count in (200_000, 800_000):
            for _ in range(count):
                x += 1
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        assert x.tolist() == [1_000_000] * 8
        assert peaks[1] - peaks[0] < 32 * 1024, peaks
        """
    )


def test_evicted_programs_are_compiled_again():
    run_python(
        """
        import torch
        from torch_pjrt.metrics import metrics
        f = torch.compile(lambda x: x.sin() + 1, backend="openxla", dynamic=False)
        for size in (2, 3, 4, 2, 3, 4):
            assert f(torch.zeros(size).to("xla")).tolist() == [1] * size
        assert metrics()["CompileTime"].samples == 6
        """,
        XLA_COMPILATION_CACHE_SIZE="2",
    )


def test_programs_are_evicted_before_the_process_runs_out_of_mappings():
    if (limit := int(Path("/proc/sys/vm/max_map_count").read_text())) > 2**21:
        pytest.skip("the limit is out of reach")
    run_python(
        f"""
        import mmap, torch
        from torch_xla.runtime import get_num_cached_compilation_graph as cached
        mappings = lambda: sum(1 for _ in open("/proc/self/maps"))
        torch.ones(2).to("xla")
        others = [mmap.mmap(-1, 1) for _ in range({limit} * 2 // 3 - 200 - mappings())]
        for size in range(3, 13):
            rows = [torch.ones(size, k).to("xla").softmax(0) for k in range(2, 8)]
            assert torch.allclose(rows[0].cpu(), torch.tensor(1 / size))
        assert 0 < cached() < 10
        assert mappings() < {limit} * 2 // 3 + 200
        """
    )
