"""Runs a function on several ranks of this host."""

import contextlib
import os
import socket
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from torch_pjrt import _C, plugin, ranks, settings, steps, stores
from torch_pjrt.distributed import threads
from torch_pjrt.spmd import mode


def launch(
    function: Callable[..., object],
    args: Sequence[object] = (),
    processes: int | None = None,
    start_method: str = "spawn",
) -> None:
    """Calls `function(local_rank, *args)` in a process for each rank, and raises their errors.

    `processes` defaults to the number of this host's devices. With the start method "thread" they
    are threads of this process instead. Under torchrun, which has made the processes already, it
    calls the function in this one.
    """
    if mode.is_on():
        raise NotImplementedError("launch: under SPMD this process drives all the devices")
    if dist.is_torchelastic_launched():
        function(ranks.local_rank(), *args)
        return
    if processes is None:
        processes = plugin.local_device_count()
    if processes < 1:
        raise ValueError(f"launch: expected at least one process, got {processes}")
    if start_method == "thread":
        threads.run(processes, lambda rank: function(rank, *args))
        return
    if start_method == "fork" and _C.is_running():
        raise RuntimeError("launch: cannot fork once the xla device has been used; use 'spawn'")
    with tempfile.TemporaryDirectory(prefix="torch-pjrt-") as folder:
        job = {
            "WORLD_SIZE": str(processes),
            "LOCAL_WORLD_SIZE": str(processes),
            "MASTER_ADDR": settings.master_address() or "127.0.0.1",
            "MASTER_PORT": settings.master_port() or str(free_ports(1)[0]),
            stores.FILE_VARIABLE: str(Path(folder, "store")),
        }
        torch.multiprocessing.start_processes(
            _run_rank, (job, function, args), nprocs=processes, start_method=start_method
        )


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        return [probe.getsockname()[1] for probe in probes]


def _run_rank(
    rank: int, job: dict[str, str], function: Callable[..., object], args: Sequence[object]
) -> None:
    os.environ.update(job, RANK=str(rank), LOCAL_RANK=str(rank))
    if settings.torch_threads() is None:
        torch.set_num_threads(ranks.cores_per_process())
    try:
        function(rank, *args)
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            steps.note_failure()
            raise
    steps.finish_rank()  # A forked process runs no exit handlers.
