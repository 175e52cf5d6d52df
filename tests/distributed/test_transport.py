from pathlib import Path

from support.native import run_native

BASE = ["base/*", "pjrt/block_pool", "pjrt/host_memory"]


def test_the_transport_is_clean_under_thread_sanitizer(tmp_path):
    stress = Path(__file__).with_name("transport_stress.cpp")
    assert run_native(stress, [*BASE, "transport/*"], "thread", tmp_path, "-O1") == "0 wrong\n"


def test_meetings_and_notices_among_many_hosts(tmp_path):
    names = ["collective", "channel", "meeting", "messenger", "reduction", "s*", "tcp_socket"]
    sources = [*BASE, *(f"transport/{name}" for name in names)]
    program = Path(__file__).with_name("many_hosts.cpp")
    assert run_native(program, sources, "address", tmp_path) == "passed\n"
