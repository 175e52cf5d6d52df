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
    assert (done.stdout.splitlines()[-1], done.stderr) == ("all checks passed", "")


def test_the_doctor_says_what_is_wrong_and_goes_on():
    done = run_command(DOCTOR, {"PJRT_LIBRARY_PATH": "/no/such/plugin.so"}, check=False)
    assert "FAILED: cannot load the PJRT plugin /no/such/plugin.so" in done.stdout
    assert done.stdout.splitlines()[-1] == "failed: devices, computation, transport"
    assert (done.returncode, done.stderr) == (1, "")
