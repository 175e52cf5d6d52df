"""Devices, generators and plugins, under PyTorch/XLA's names."""

import gc
import os
import sys

import pytest
import torch
from support import same
from support.fresh import in_fresh_process

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_pjrt import _C
from torch_pjrt.plugins import discovery
from torch_xla._internal import pjrt as internal_pjrt
from torch_xla._internal import tpu
from torch_xla.core import xla_env_vars
from torch_xla.experimental import pjrt, plugins
from torch_xla.experimental import tpu as old_tpu


def test_the_one_device_under_its_names():
    device = torch_xla.device()
    assert (torch_xla.devices(), torch_xla.device_count()) == ([device], 1)
    assert torch_xla.real_devices() == xm.xla_real_devices([device]) == ["CPU:0"]
    assert xm.xla_replication_devices(["xla:0"]) == ["CPU:0"]
    assert (xm.xla_device_hw(device), xm.xla_device_kind()) == ("CPU", "cpu")
    assert [xm.is_xla_tensor(torch.ones(1, device=d)) for d in (device, "cpu")] == [True, False]
    assert xr.global_runtime_device_attributes() == [
        xr.runtime_device_attributes("xla:0") | {"name": "CPU:0"}
    ]
    assert xr.is_bf16_supported()
    for other in ("xla", "xla:1", "cpu"):
        with pytest.raises(RuntimeError, match="xla:0"):
            xm.xla_device_hw(other)
    with pytest.raises(RuntimeError, match="MASTER_ADDR"):
        xr.get_master_ip()


def test_the_names_that_older_scripts_use():
    supported = xm.get_xla_supported_devices
    assert supported() == supported(1) == supported("CPU") == supported(None, 4) == ["xla:0"]
    assert supported("TPU", 8) == supported(devkind="TPU") == []
    assert (xm.xrt_world_size(defval=5), xm.get_ordinal(defval=5), pjrt.world_size()) == (1, 0, 1)
    assert (xm.parse_xla_device("CPU:3"), xm.parse_xla_device("xla")) == (("CPU", 3), None)
    assert xr.using_pjrt() is pjrt.using_pjrt() is True
    assert xla_env_vars.HOST_ORDINAL not in os.environ


def test_libraries_learn_that_there_is_no_tpu():
    assert tpu.num_available_devices() == 0
    for ask in (tpu.get_tpu_env, old_tpu.version):
        with pytest.raises(OSError, match="no TPU"):
            ask()


def test_spmd_is_off_until_it_is_asked_for():
    assert not xr.is_spmd()
    assert torch_xla._XLAC._get_xla_sharding_spec(torch.ones(1, device="xla")) == ""


def draw():
    return torch.rand(8, device="xla").cpu()


def test_a_seed_is_the_generators_state():
    torch_xla.manual_seed(42)
    assert xm.get_rng_state() == 42
    first = draw()
    xm.set_rng_state(42, "xla:0")
    same(draw(), first)


def test_an_integer_state_continues_the_stream_without_disturbing_it():
    for seed in range(8):
        torch.manual_seed(seed)
        expected = [draw() for _ in range(3)][1:]
        torch.manual_seed(seed)
        draw()
        state = torch.tensor(xm.get_rng_state())
        same([draw(), draw()], expected, rtol=0, atol=0)
        xm.set_rng_state(state.item())
        same([draw(), draw()], expected, rtol=0, atol=0)


@pytest.mark.parametrize("enabled", [True, False])
def test_fork_rng_restores_the_stream(enabled):
    with xm.fork_rng(enabled=enabled):
        inside = draw()
    assert torch.equal(draw(), inside) == enabled


def test_memory_info_follows_a_tensor():
    gc.collect()
    before = xm.get_memory_info()
    kept = torch.zeros(1 << 20).to("xla")
    after = xm.get_memory_info(kept.device)
    assert list(after) == ["bytes_used", "bytes_limit", "peak_bytes_used"]
    assert after["bytes_used"] - before["bytes_used"] == kept.nbytes
    assert after["bytes_used"] <= after["peak_bytes_used"] < after["bytes_limit"]
    assert before["kb_free"] - after["kb_free"] == 4096 < after["kb_total"]


def test_matrix_products_are_exact_at_any_precision():
    x = torch.randn(16, 16)
    try:
        for precision in ("highest", "high"):
            torch_xla._XLAC._xla_set_mat_mul_precision(precision)
            assert torch_xla.backends.get_mat_mul_precision() == precision
            same(x.to("xla") @ x.to("xla"), x @ x)
        with pytest.raises(ValueError, match="got 'low'"):
            torch_xla.backends.set_mat_mul_precision("low")
    finally:
        torch_xla.backends.set_mat_mul_precision("default")


@in_fresh_process()
def test_the_device_type_is_fixed_once_the_runtime_has_started():
    xr.set_device_type("TPU_C_API")
    assert xr.device_type() == "TPU"
    xr.set_device_type("cpu")
    assert not _C.is_running()
    torch.ones(1, device="xla")
    xr.set_device_type("CPU")
    with pytest.raises(RuntimeError, match="has started on CPU"):
        xr.set_device_type("TPU")


class Abacus(plugins.DevicePlugin):
    """The CPU plugin under another name."""

    configured = None

    def library_path(self):
        return discovery.library("CPU")

    def client_create_options(self):
        return {"cpu_device_count": 1}

    def physical_chip_count(self):
        return 2

    def host_index(self):
        return 7

    def configure_single_process(self):
        Abacus.configured = "alone"

    def configure_multiprocess(self, local_rank, local_world_size):
        Abacus.configured = local_rank, local_world_size


def count_beads():
    return torch.ones(3, device="xla").sum().item(), Abacus.configured, xr.host_index()


@in_fresh_process(PJRT_DEVICE="abacus")
def test_a_registered_plugin_is_configured_and_loaded():
    plugins.register_plugin("Abacus", Abacus())
    results = internal_pjrt.run_multiprocess(count_beads, start_method="fork")
    assert results == {0: (3, (0, 2), 7), 1: (3, (1, 2), 7)}
    assert (count_beads(), torch_xla.real_devices()) == ((3, "alone", 7), ["ABACUS:0"])


@in_fresh_process(PJRT_DEVICE="ABACUS")
def test_an_installed_plugin_is_found_by_its_entry_point(tmp_path):
    (package := tmp_path / "abacus-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: abacus\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[torch_xla.plugins]\nabacus = {__name__}:Abacus\n")
    sys.path.append(str(tmp_path))
    plugins.use_dynamic_plugins()
    assert count_beads() == (3, "alone", 7)
