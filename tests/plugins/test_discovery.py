"""Which plugin is chosen, and what it would be told. Its files are fakes, and none is loaded."""

import importlib
import sys

import pytest

from torch_pjrt import plugin
from torch_pjrt.plugins import descriptions, discovery, tpu
from torch_pjrt.ranks import Place

CUDA = "jax_plugins/xla_cuda13/xla_cuda_plugin.so"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Makes files on an imitated host, whose folders are also searched for packages."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(discovery, "_DEVICE_FILES", tmp_path / "dev")
    monkeypatch.setattr(discovery, "_PCI_DEVICES", tmp_path / "pci")
    for name in ("PJRT_DEVICE", "PJRT_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)

    def add(name, text="raise AssertionError('it was imported')"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        importlib.invalidate_caches()
        return str(tmp_path / name)

    return add


def test_plugins_are_found_in_both_packages_and_by_entry_point(host, monkeypatch):
    expected = {
        "CUDA": host(CUDA),
        "ROCM": host("xla_plugins/xla_rocm7_pjrt/xla_gpu_pjrt.so"),
        "BEADS": host("jax_beads/libpjrt_beads.so"),
    }
    for name in ("jax_plugins/xla_cuda12/xla_cuda_plugin.so", "jax_beads/libhelper.so"):
        host(name)
    for package in ("jax_plugins/xla_cuda13", "jax_beads"):
        host(f"{package}/__init__.py")
    host("beads-1.dist-info/METADATA", "Name: beads\nVersion: 1\n")
    host("beads-1.dist-info/entry_points.txt", "[jax_plugins]\nbeads = jax_beads\n")
    for name, path in expected.items():
        monkeypatch.setenv("PJRT_DEVICE", name.lower())
        assert plugin.description().library() == path
    assert not {"jax", "jax_plugins", "jax_beads"} & set(sys.modules)
    monkeypatch.setenv("PJRT_DEVICE", "other")
    with pytest.raises(RuntimeError, match=r"expected CPU or CUDA or TPU .*ROCM or BEADS"):
        plugin.description()


def test_an_accelerator_is_the_default_only_with_both_its_hardware_and_its_plugin(host):
    host("libtpu/libtpu.so")
    host("dev/nvidia0")
    host("pci/0/vendor", "0x1ae0\n")
    host("pci/0/device", "0x0042\n")  # Google's network controller.
    assert plugin.device_type() == "CPU"
    host(CUDA)
    assert plugin.device_type() == "CUDA"
    host("pci/0/device", "0x005e\n")
    assert (plugin.device_type(), plugin.local_device_count()) == ("TPU", 1)


@pytest.mark.parametrize(("name", "extra"), [("CUDA", "cuda"), ("GPU", "cuda"), ("TPU", "tpu")])
def test_a_missing_plugin_names_its_extra(host, monkeypatch, name, extra):
    monkeypatch.setenv("PJRT_DEVICE", name)
    with pytest.raises(RuntimeError, match=rf"install the \[{extra}\] extra"):
        plugin.description().library()
    assert extra in importlib.metadata.metadata("torch-pjrt").get_all("Provides-Extra")


def test_each_process_takes_one_gpu(host, monkeypatch):
    for name in ("nvidia0", "nvidia1", "nvidiactl"):
        host(f"dev/{name}")
    options = descriptions.BUILT_IN["CUDA"].client_options
    told = options(Place(index=3, count=4, local_index=1, local_count=2))
    assert (told["node_id"], told["num_nodes"], told["visible_devices"]) == (3, 4, [1])
    with pytest.raises(RuntimeError, match="rank 2 needs a GPU of its own, but this host has 2"):
        options(Place(2, 3, 2, 3))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert options(Place(1, 2, 1, 2))["visible_devices"] == [0]


def test_each_process_takes_one_tpu_chip(host, monkeypatch):
    monkeypatch.setenv("TPU_HOST_BOUNDS", "1,1,2")
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "a,b")
    told = tpu.environment(Place(index=6, count=8, local_index=2, local_count=4))
    assert told.pop("TPU_PROCESS_ADDRESSES").split(",")[3:5] == ["a:8479", "b:8476"]
    assert told == {
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": "2,2,2",
        "TPU_VISIBLE_CHIPS": "2",
        "CLOUD_TPU_TASK_ID": "6",
        "TPU_PROCESS_PORT": "8478",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "TPU_SKIP_MDS_QUERY": "1",
    }
    with pytest.raises(RuntimeError, match="a TPU chip for each of 3 ranks"):
        tpu.environment(Place(0, 3, 0, 3))
