import sys

import torch
from support import run_command

DOCTOR = [sys.executable, "-m", "torch_pjrt", "doctor"]


def test_the_doctor_describes_and_checks_a_sound_installation():
    done = run_command(DOCTOR, {"XLA_SYNC_WAIT": "1"})
    for words in (
        f"torch {torch.__version__.partition('+')[0]}",
        "XLA_SYNC_WAIT=1",
        "xla_cpu_pjrt.so",
        "xla:0 is a cpu device",
        "gives the CPU's result",
        "through shared memory",
    ):
        assert words in done.stdout
    assert done.stdout.count("trains on xla, and gets the CPU's weights") == 5
    assert (done.stdout.splitlines()[-1], done.stderr) == ("all checks passed", "")


def test_the_doctor_says_what_is_wrong_and_goes_on(tmp_path):
    (tmp_path / "kernels.py").write_text("")  # A version that has nothing to patch.
    environment = {"PJRT_LIBRARY_PATH": "/no/such/plugin.so", "PYTHONPATH": str(tmp_path)}
    done = run_command(DOCTOR, environment, check=False)
    assert "FAILED: cannot load the PJRT plugin /no/such/plugin.so" in done.stdout
    assert "run_pretrained_models_without_hub_kernels does not fit kernels" in done.stdout
    failed = "failed: devices, computation, transport, libraries, patches"
    assert (done.stdout.splitlines()[-1], done.returncode, done.stderr) == (failed, 1, "")
