"""Serves captures of the timeline. A request is a duration, and its answer is a trace in JSON."""

import contextlib
import json
import os
import socket
import struct
import threading
import time

from torch_pjrt import _C

_REQUEST = struct.Struct("!8sI")
_GREETING = b"xlatrace"
_PATIENCE_S = 10


class TraceServer:
    """Listens on loopback only, since anyone who can connect may capture."""

    def __init__(self, port: int) -> None:
        self._socket = socket.create_server(("127.0.0.1", port))
        self.port: int = self._socket.getsockname()[1]
        threading.Thread(target=self._serve, name="xla trace server", daemon=True).start()

    def is_closed(self) -> bool:
        return self._socket.fileno() < 0

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _serve(self) -> None:
        while True:
            try:
                connection, _ = self._socket.accept()
            except OSError:  # Closed.
                return
            with connection, contextlib.suppress(OSError, struct.error):
                connection.settimeout(_PATIENCE_S)
                with connection.makefile("rb") as reader:
                    greeting, milliseconds = _REQUEST.unpack(reader.read(_REQUEST.size))
                if greeting == _GREETING:
                    connection.sendall(_capture(milliseconds))


def request(connection: socket.socket, milliseconds: int, patience_s: float) -> bytes:
    """Empty if nothing happened in that time."""
    connection.settimeout(milliseconds / 1000 + patience_s)
    connection.sendall(_REQUEST.pack(_GREETING, int(milliseconds)))
    with connection.makefile("rb") as reader:
        return reader.read()


def _capture(milliseconds: int) -> bytes:
    listener = _C.SpanListener()
    time.sleep(milliseconds / 1000)
    spans, process = listener.finish(), os.getpid()
    events: list[dict[str, object]] = [
        {"ph": "X", "name": name, "pid": process, "tid": row, "ts": start / 1e3, "dur": took / 1e3}
        for name, row, _, start, took in spans
    ]
    events += [
        {"ph": "M", "name": "thread_name", "pid": process, "tid": row, "args": {"name": title}}
        for row, title in {row: title for _, row, title, _, _ in spans if title}.items()
    ]
    return json.dumps({"traceEvents": events}).encode() if spans else b""
