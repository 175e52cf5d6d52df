"""Each patch works, and is still needed: without it, stock PyTorch gets the device wrong."""

import importlib

import pytest
import torch
from support import run_python
from torch.optim.optimizer import _default_to_fused_or_foreach


def test_foreach_is_the_default_on_the_device_alone():
    assert _default_to_fused_or_foreach([torch.ones(1, device="xla")], False) == (False, True)
    assert _default_to_fused_or_foreach([torch.ones(1)], False) == (False, False)


def test_byteswap_is_refused_on_the_device_alone():
    with pytest.raises(RuntimeError, match="byteswap"):
        torch.ones(1, device="xla").untyped_storage().byteswap(torch.float32)
    x = torch.tensor([1], dtype=torch.int16)
    x.untyped_storage().byteswap(torch.int16)
    assert x.item() == 256


def test_the_patches_are_still_needed():
    done = run_python(
        """
        import sys, types, torch
        sys.modules["torch_pjrt.patches"] = types.SimpleNamespace(apply=lambda: None)
        import torch_pjrt
        torch.manual_seed(123)
        assert torch.xla.initial_seed() != 123
        assert "xla" not in torch.utils._foreach_utils._get_foreach_kernels_supported_devices()
        assert "xla" not in torch.utils._foreach_utils._get_fused_kernels_supported_devices()
        from torch.optim.optimizer import _get_capturable_supported_devices
        assert "xla" not in _get_capturable_supported_devices(supports_xla=False)
        import torch.distributed as dist, torch.distributed._functional_collectives as functional
        dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
        assert dist.group.WORLD.name() == "undefined" or torch.__version__ >= "2.14"
        assert dist.broadcast not in functional.traceable_collective_remaps
        assert torch._dynamo.lookup_backend("openxla").__module__.startswith("torch._dynamo")
        assert not torch._subclasses.fake_tensor._is_indexed_device_type("xla")
        from torch.distributed.device_mesh import DeviceMesh
        assert not hasattr(DeviceMesh("xla", [0]), "_dim_group_names")
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        print("only byteswap is left", flush=True)
        torch.ones(1, device="xla").untyped_storage().byteswap(torch.float32)
        """,
        check=False,
        TORCH_DEVICE_BACKEND_AUTOLOAD="0",
        GLOO_SOCKET_IFNAME="lo",
    )
    assert done.stdout == "only byteswap is left\n", done.stderr
    assert done.returncode < 0


def test_a_fake_tensor_made_on_xla_meets_one_on_its_first_device():
    with torch._subclasses.FakeTensorMode():
        assert (torch.ones(2, device="xla") + torch.ones(2, device="xla:0")).device.index == 0


def test_a_library_is_patched_once_whole_even_if_it_is_what_imports_torch(tmp_path, monkeypatch):
    (tmp_path / "early_library.py").write_text(
        "from torch_pjrt._import_hook import after_library_import\n"
        "after_library_import(__name__, lambda module: module.patches.append(1))\n"
        "after_library_import(__name__, lambda module: module.renamed)\n"
        "patches = []\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(UserWarning, match="does not know this version of early_library.*renamed"):
        assert importlib.import_module("early_library").patches == [1]
