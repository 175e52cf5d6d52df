"""Control groups, and the pool that the CPU plugin's large allocations come from."""

import os

import pytest
import torch
from support import resident_growth, run_python
from support.fresh import in_fresh_process

from torch_pjrt import cgroups, plugin, ranks
from torch_pjrt.plugins import discovery

MIB = 2**20
VERSION_2 = {
    "proc/cgroup": "0::/jobs/one/task",
    "proc/mountinfo": "30 1 0:26 / {}/all rw shared:4 - cgroup2 cgroup2 rw",
    "all/jobs/memory.max": "3000",
    "all/jobs/cpu.max": "max 100000",
    "all/jobs/one/memory.max": "5000",
    "all/jobs/one/cpu.max": "150000 100000",
    "all/jobs/one/task/memory.max": "max",
    "all/other/memory.max": "7",
}
VERSION_1_IN_A_CONTAINER = {
    "proc/cgroup": "5:memory:/docker/abc/inner\n4:cpu,cpuacct:/docker/abc\n0::/",
    "proc/mountinfo": "31 1 0:27 /docker/abc {0}/memory rw - cgroup cgroup rw,memory\n"
    "32 1 0:28 /docker/abc {0}/cpu rw - cgroup cgroup rw,cpu,cpuacct",
    "memory/memory.limit_in_bytes": "9223372036854771712",
    "memory/inner/memory.limit_in_bytes": "3000",
    "cpu/cpu.cfs_quota_us": "200000",
    "cpu/cpu.cfs_period_us": "100000",
}
UNLIMITED = VERSION_1_IN_A_CONTAINER | {
    "proc/cgroup": "4:cpu,cpuacct:/docker/abc",
    "cpu/cpu.cfs_quota_us": "-1",
}


def pretend(files, folder, monkeypatch):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.format(folder) + "\n")
    monkeypatch.setattr(cgroups, "_PROCESS", folder / "proc")


@pytest.mark.parametrize(
    ("files", "limits"),
    [
        (VERSION_2, (3000, 2)),
        (VERSION_1_IN_A_CONTAINER, (3000, 2)),
        (UNLIMITED, (None, None)),
        ({}, (None, None)),
    ],
)
def test_limits_come_from_the_processs_own_groups(files, limits, tmp_path, monkeypatch):
    pretend(files, tmp_path, monkeypatch)
    assert (cgroups.memory_limit(), cgroups.core_limit()) == limits


def test_ranks_share_the_limits(tmp_path, monkeypatch):
    pretend(VERSION_2, tmp_path, monkeypatch)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert (plugin.choose().host_memory, ranks.cores_per_process()) == (3000, 2)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert (plugin.choose().host_memory, ranks.cores_per_process()) == (1500, 1)


def test_only_a_known_build_is_pooled_and_that_can_be_turned_off(tmp_path, monkeypatch):
    assert plugin.choose().pools_memory
    with monkeypatch.context() as patched:
        patched.setenv("TORCH_PJRT_MEMORY_POOL", "off")
        assert not plugin.choose().pools_memory
    with open(discovery.library("CPU"), "rb") as known, open(tmp_path / "x.so", "wb") as unknown:
        unknown.write(known.read(64))
    monkeypatch.setenv("PJRT_LIBRARY_PATH", str(tmp_path / "x.so"))
    assert not plugin.choose().pools_memory


def test_a_forked_worker_has_none_of_the_pool():
    run_python(
        """
        import os, torch
        resident = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096
        x = torch.ones(2**27, device="xla")
        x[0].item()
        before = resident()
        if (child := os.fork()) == 0:
            os._exit(int(resident() > before - x.nbytes))
        assert os.waitpid(child, 0)[1] == 0
        """
    )


@in_fresh_process()
def test_growing_shapes_do_not_fragment_the_pool():
    def grow():
        kept = []
        for size in range(20, 61):
            kept.append([torch.empty(size * MIB // 4).to("xla"), torch.ones(MIB // 16).to("xla")])
            kept[-1][0] = None

    torch.ones(1).to("xla")
    assert resident_growth(grow) < 200 * MIB
