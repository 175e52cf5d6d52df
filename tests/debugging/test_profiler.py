"""The timeline, in torch.profiler and through PyTorch/XLA's `xp`."""

import json
import socket
import time

import pytest
import torch
import torch.distributed as dist
from support import counter
from support.ranks import on_ranks

import torch_pjrt
import torch_xla.debug.profiler as xp
import torch_xla.utils.utils as xu


def spans_in(path):
    """The first of each name, as its start and end in microseconds."""
    events = [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]
    events.sort(key=lambda event: -event["ts"])
    return {event["name"]: (event["ts"], event["ts"] + event["dur"]) for event in events}


def test_a_profile_shows_each_stage_in_order_beside_the_ops(tmp_path):
    with torch.profiler.profile() as profile:
        torch.ones(53).to("xla").expm1().cpu()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    spans = spans_in(tmp_path / "trace.json")
    stages = ["upload", "record", "compile", "run program", "download"]
    names = [next(name for name in spans if name.startswith(f"xla: {stage}")) for stage in stages]
    times = [moment for name in names for moment in spans[name]]
    assert times == sorted(times)
    assert spans["aten::expm1"][0] < spans["xla: compile"][0] < spans["xla: wait for the device"][1]
    assert abs(spans["aten::expm1"][1] - spans["xla: record"][0]) < 100_000
    assert {"xla: compile", "aten::expm1"} <= {event.key for event in profile.key_averages()}


def test_a_profile_waits_for_launched_work_and_holds_only_its_own():
    for _ in range(2):
        with torch.profiler.profile() as profile:
            kept = torch.ones(59, device="xla").log1p()
            torch_pjrt.sync()
        assert sum(event.name.startswith("xla: run") for event in profile.events()) == 1
        (kept + 1).cpu()


@on_ranks(2)
def test_a_late_rank_shows_as_its_peers_wait(tmp_path):
    def step():
        x = torch.ones(4).to("xla")
        dist.all_reduce(x)
        dist.all_gather_into_tensor(torch.empty(8, device="xla"), x)
        torch_pjrt.sync(wait=True)

    step()
    with torch.profiler.profile() as profile:
        dist.barrier()
        time.sleep(dist.get_rank())
        step()
    profile.export_chrome_trace(str(path := tmp_path / f"{dist.get_rank()}.json"))
    spans = spans_in(path)
    assert {"xla: wait for all_gather", "xla: wait for barrier"} <= set(spans)
    start, end = spans["xla: wait for all_reduce"]
    run = next(span for name, span in spans.items() if name.startswith("xla: run"))
    assert run[0] <= start <= end <= run[1]
    assert (end - start > 500_000) == (dist.get_rank() == 0)


@xp.trace_me("forward")
def forward():
    return torch.ones(2, device="xla") * 2


def test_start_trace_writes_the_named_scopes(tmp_path):
    xp.start_trace(tmp_path / "logs")
    with pytest.raises(RuntimeError, match="started already"):
        xp.start_trace(tmp_path)
    with xp.StepTrace("train", step_num=3), xp.Trace("model"):
        kept = forward()
    xp.stop_trace()
    (path,) = (tmp_path / "logs").iterdir()
    assert {"train (step_num=3)", "model", "forward", "aten::mul", "xla: record"} <= set(
        spans_in(path)
    )
    assert (counter("MarkStep"), kept.tolist()) == (1, [2, 2])
    with pytest.raises(RuntimeError, match="no trace has been started"):
        xp.stop_trace()


def test_a_named_scope_does_not_break_a_compiled_graph():
    compiled = torch.compile(forward, backend="openxla", fullgraph=True)
    assert compiled().tolist() == [2, 2]


def test_a_server_captures_a_running_loop(tmp_path):
    forward().cpu()
    server = xp.start_server(0)
    address = f"127.0.0.1:{server.port}"
    try:
        assert xp.start_server(server.port) is server
        with socket.create_connection(("127.0.0.1", server.port)) as stranger:
            stranger.sendall(b"GET / HTTP/1.0\r\n\r\n")
        with pytest.raises(RuntimeError, match="did nothing in 2 attempts"):
            xp.trace(address, tmp_path, duration_ms=10, num_tracing_attempts=2)
        thread = xp.trace_detached(address, tmp_path, duration_ms=300, timeout_s=30)
        while thread.is_alive():
            forward().cpu()
            time.sleep(0.01)
    finally:
        server.close()
    (path,) = tmp_path.iterdir()
    assert {"forward", "xla: record", "xla: download"} <= set(spans_in(path))


def test_tracing_without_a_server_gives_up(tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", xu.get_free_tcp_ports()[0]))
        with pytest.raises(RuntimeError, match="no server answers"):
            xp.trace(f"127.0.0.1:{silent.getsockname()[1]}", tmp_path, timeout_s=0)
    with pytest.raises(ValueError, match="localhost:9012"):
        xp.trace("9012", tmp_path)
