from pathlib import Path

from support.native import run_native


def test_the_transport_is_clean_under_thread_sanitizer(tmp_path):
    stress = Path(__file__).with_name("transport_stress.cpp")
    assert (
        run_native(stress, ["base/type", "transport/*"], "thread", tmp_path, "-O1") == "0 wrong\n"
    )
