"""Loading, and what can go wrong with it. Each test needs a process of its own."""

from importlib.metadata import requires

import pytest
import torch
from support import run_python

FIRST_USE_TWICE = """
    import torch
    for _ in range(2):
        try:
            torch.ones(1, device="xla")
        except (RuntimeError, ValueError) as error:
            print(error)
"""


def test_the_device_needs_no_import_loads_late_and_prints_nothing():
    done = run_python("""
        import pathlib, sys, torch
        loaded = lambda: "xla_cpu_pjrt.so" in pathlib.Path("/proc/self/maps").read_text()
        torch.manual_seed(0)
        assert not loaded()
        assert (torch.ones(1, device="xla") + 1).item() == 2
        assert loaded() and "torch._dynamo" not in sys.modules
    """)
    assert (done.stdout, done.stderr) == ("", "")


@pytest.mark.parametrize(
    ("module", "autoload"), [("torch_pjrt", "1"), ("torch_xla", "1"), ("torch_xla", "0")]
)
def test_the_package_may_be_imported_before_torch(module, autoload):
    code = f"import {module}, torch; print(torch.ones(1, device='xla'))"
    assert "xla:0" in run_python(code, TORCH_DEVICE_BACKEND_AUTOLOAD=autoload).stdout


def test_the_wheel_requires_the_torch_it_was_built_with():
    assert f"torch=={torch.__version__.partition('+')[0]}" in requires("torch-pjrt")


def test_another_torch_is_told_how_to_rebuild():
    done = run_python(
        """
        import torch, _torch_pjrt_autoload
        torch.__version__ = "2.99.0"
        _torch_pjrt_autoload.load()
        print("torch still works")
        import torch_xla
        """,
        check=False,
        TORCH_DEVICE_BACKEND_AUTOLOAD="0",
    )
    assert (done.returncode, done.stdout) == (1, "torch still works\n")
    assert "but torch 2.99.0 is installed" in done.stderr.splitlines()[-1]
    assert "--no-build-isolation" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (
            {"PJRT_LIBRARY_PATH": "/no/such/plugin.so"},
            "cannot load the PJRT plugin /no/such/plugin.so",
        ),
        ({"PJRT_LIBRARY_PATH": "libm.so.6"}, "is not a PJRT plugin"),
        ({"PJRT_DEVICE": "abacus"}, "no PJRT plugin is known for PJRT_DEVICE=ABACUS"),
        ({"TORCH_PJRT_CPU_KERNELS": "maybe"}, "TORCH_PJRT_CPU_KERNELS must be one of"),
    ],
)
def test_a_missing_plugin_or_a_bad_setting_raises(environment, message):
    assert run_python(FIRST_USE_TWICE, **environment).stdout.count(message) == 2


def test_an_uninstalled_plugin_says_what_to_install():
    code = "    import sys; sys.modules['xla_plugins'] = None" + FIRST_USE_TWICE
    assert "pip install xla-cpu-pjrt" in run_python(code).stdout


def test_a_failed_compilation_raises_and_spares_other_tensors():
    run_python(
        """
        import pytest, torch, torch_pjrt
        kept = torch.ones(2).to("xla")
        failed = kept + 1
        for read in (failed.cpu, failed.cpu, lambda: (failed * 2).cpu()):
            with pytest.raises(RuntimeError, match="failed to compile.*aten::add.*no_such_option"):
                read()
        assert kept.tolist() == [1, 1]
        unread = kept * 3
        with pytest.raises(RuntimeError, match="failed to compile"):
            torch_pjrt.sync(wait=True)
        """,
        TORCH_PJRT_COMPILE_OPTIONS="no_such_option=1",
    )


def test_a_child_forked_after_start_up_raises_and_the_parent_goes_on():
    run_python("""
        import os, pytest, torch, torch_pjrt
        x = torch.ones(100_000, device="xla")
        assert x.sum().item() == 100_000
        if (child := os.fork()) == 0:
            for use in (lambda: x + 1, x.cpu, torch_pjrt.sync, lambda: torch.ones(1, device="xla")):
                with pytest.raises(RuntimeError, match="forked after it started"):
                    use()
            torch.manual_seed(1)
            del x
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        loader = torch.utils.data.DataLoader(range(6), batch_size=3, num_workers=2)
        assert [(batch.to("xla") + 1).sum().item() for batch in loader] == [6, 15]
    """)


def test_exit_waits_for_a_program_in_flight():
    done = run_python("""
        import torch, torch_pjrt
        x = torch.ones(500, 500, device="xla")
        y = x @ x
        torch_pjrt.sync()
    """)
    assert done.stderr == ""


def test_another_devices_backward_pass_does_not_count_ours_at_each_node():
    done = run_python(
        """
        import os, torch
        from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
        from torch_pjrt import plugin

        _setup_privateuseone_for_python_backend("other")
        asked = []
        plugin.local_device_count = lambda: asked.append(1) or 1

        class Copy(torch.autograd.Function):
            def forward(context, x):
                return torch._C._acc.create_empty_tensor((1,), torch.float32)

            def backward(context, grad):
                return grad

        x = y = Copy.forward(None, None).requires_grad_()
        for _ in range(50):
            y = Copy.apply(y)
        torch.autograd.grad(y, x, Copy.forward(None, None))
        print(len(asked), flush=True)
        os._exit(0)  # With a backend in Python, PyTorch itself often aborts at exit.
        """
    )
    assert done.stdout == "1\n"
