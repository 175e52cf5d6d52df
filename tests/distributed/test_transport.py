import os
import platform

from support import ROOT, run_command


def test_the_transport_is_clean_under_thread_sanitizer(tmp_path):
    sources = [ROOT / "tests/distributed/transport_stress.cpp", ROOT / "csrc/base/type.cpp"]
    sources += (ROOT / "csrc/transport").glob("*.cpp")
    flags = ["-std=c++20", "-O1", "-g1", "-fsanitize=thread", f"-I{ROOT / 'csrc'}"]
    run_command([os.environ.get("CXX", "c++"), *flags, *sources, "-o", tmp_path / "stress"])
    # Older sanitizers cannot cope with the address randomization of newer kernels.
    done = run_command(["setarch", platform.machine(), "-R", tmp_path / "stress"])
    assert (done.stdout, done.stderr) == ("0 wrong\n", "")
