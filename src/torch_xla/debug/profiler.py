"""PyTorch/XLA's `xp`. Traces are JSON files for Perfetto or chrome://tracing."""

import contextlib
import functools
import itertools
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from torch_pjrt import _C, ranks
from torch_xla import _steps
from torch_xla.debug import _trace_server

_numbers = itertools.count()
_servers: dict[int, _trace_server.TraceServer] = {}
_capture: tuple[torch.profiler.profile, Path] | None = None


class Trace(contextlib.ContextDecorator):
    """Names a stretch of the timeline."""

    def __init__(self, name: str, **kwargs: object) -> None:
        details = ", ".join(f"{key}={value}" for key, value in kwargs.items())
        self.name = f"{name} ({details})" if details else name
        self._entered: list[tuple[torch.profiler.record_function, int]] = []

    def __enter__(self) -> "Trace":
        if not torch.compiler.is_compiling():
            scope = torch.profiler.record_function(self.name).__enter__()
            self._entered.append((scope, time.time_ns()))
        return self

    def __exit__(self, *error: Any) -> None:
        if not torch.compiler.is_compiling():
            scope, start = self._entered.pop()
            _C.add_scope(self.name, start)
            scope.__exit__(*error)


class StepTrace(Trace):
    """Also syncs at its end, in place of the loader's next sync."""

    def __exit__(self, *error: Any) -> None:
        try:
            _steps.end_traced_step()
        finally:
            super().__exit__(*error)


def trace_me(scope: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def traced(*args: object, **kwargs: object) -> Any:
            with Trace(scope):
                return function(*args, **kwargs)

        return traced

    return decorate


def _new_file(folder: str | os.PathLike[str]) -> Path:
    Path(folder).mkdir(parents=True, exist_ok=True)
    name = f"{time.strftime('%Y%m%d-%H%M%S')}.{os.getpid()}.{next(_numbers)}.pt.trace.json"
    return Path(folder, f"rank{ranks.rank()}.{name}").absolute()


def start_trace(log_dir: str | os.PathLike[str]) -> None:
    """Starts torch.profiler, for `stop_trace` to write a file in `log_dir`."""
    global _capture
    if _capture is not None:
        raise RuntimeError("start_trace: a trace has been started already")
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    path = _new_file(log_dir)
    profile.start()
    _capture = profile, path


def stop_trace() -> None:
    global _capture
    if _capture is None:
        raise RuntimeError("stop_trace: no trace has been started")
    (profile, path), _capture = _capture, None
    profile.stop()
    profile.export_chrome_trace(str(path))


def start_server(port: int, only_on_master: bool = True) -> _trace_server.TraceServer | None:
    """Lets `trace` capture this process, from this host only."""
    if only_on_master and ranks.local_rank() != 0:
        return None
    if port not in _servers or _servers[port].is_closed():
        server = _trace_server.TraceServer(port)
        port = server.port  # Zero asks for any free one.
        _servers[port] = server
    return _servers[port]


def trace(
    service_addr: str,
    logdir: str | os.PathLike[str],
    duration_ms: int = 1000,
    num_tracing_attempts: int = 3,
    host_tracer_level: int = 2,
    device_tracer_level: int = 1,
    delay_ms: int = 0,
    timeout_s: int = 120,
    interval_s: int = 5,
) -> None:
    """Captures the device's work and the named scopes from a server, into a file in `logdir`.

    It waits up to `timeout_s` for the server to appear, and tries again while nothing happens.
    """
    host, _, port = service_addr.rpartition(":")
    if not host or not port.isdecimal():
        raise ValueError(f"trace: expected an address like localhost:9012, got {service_addr!r}")
    if duration_ms <= 0 or num_tracing_attempts < 1:
        raise ValueError(
            "trace: expected a positive duration and number of attempts, "
            f"got {duration_ms} and {num_tracing_attempts}"
        )
    time.sleep(delay_ms / 1000)
    for _attempt in range(num_tracing_attempts):
        with _connect(host, int(port), timeout_s, interval_s) as connection:
            if captured := _trace_server.request(connection, duration_ms, timeout_s):
                _new_file(logdir).write_bytes(captured)
                return
    raise RuntimeError(f"trace: {service_addr} did nothing in {num_tracing_attempts} attempts")


def _connect(host: str, port: int, timeout_s: float, interval_s: float) -> socket.socket:
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            return socket.create_connection((host, port), max(timeout_s, 1))
        except ConnectionError as error:
            if time.monotonic() + interval_s > deadline:
                raise RuntimeError(f"trace: no server answers at {host}:{port}") from error
            time.sleep(interval_s)


@functools.wraps(trace, assigned=())
def trace_detached(*args: Any, **kwargs: Any) -> threading.Thread:
    """`trace` on a thread of its own, which the process waits for at its end."""
    thread = threading.Thread(target=trace, args=args, kwargs=kwargs)
    thread.start()
    return thread
