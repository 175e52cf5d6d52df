import os
import platform

from support import ROOT, run_command


def test_the_transport_is_clean_under_thread_sanitizer(tmp_path):
    sources = [ROOT / "tests/distributed/transport_stress.cpp", ROOT / "csrc/base/type.cpp"]
    sources += (ROOT / "csrc/transport").glob("*.cpp")
    # As one unit, like a layer of the build.
    (tmp_path / "all.cpp").write_text("".join(f'#include "{path}"\n' for path in sources))
    flags = ["-std=c++20", "-O1", "-g1", "-fsanitize=thread", f"-I{ROOT / 'csrc'}"]
    compiler = os.environ.get("CXX", "c++")
    run_command([compiler, *flags, tmp_path / "all.cpp", "-o", tmp_path / "stress"])
    # Older sanitizers cannot cope with the address randomization of newer kernels.
    done = run_command(["setarch", platform.machine(), "-R", tmp_path / "stress"])
    assert (done.stdout, done.stderr) == ("0 wrong\n", "")
