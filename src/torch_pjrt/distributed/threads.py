"""Ranks as threads of this process, each on a device of its own."""

import contextlib
import ctypes
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from torch_pjrt import _C, ranks, steps, stores
from torch_pjrt.plugins import descriptions

_Result = TypeVar("_Result")


class _World(threading.local):
    """torch.distributed's record of its groups, which is otherwise the process's."""

    def __init__(self) -> None:
        stock = dist.distributed_c10d._World()
        for name, member in vars(type(stock)).items():
            if isinstance(member, property) and name != "pg_config_info":
                setattr(self, name, None if name == "default_pg" else type(getattr(stock, name))())

    pg_config_info = vars(dist.distributed_c10d._World)["pg_config_info"]


@contextlib.contextmanager
def _separate_groups() -> Iterator[None]:
    module: Any = dist.distributed_c10d
    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    before = module._world, handlers["env"], sys.excepthook
    # The environment cannot say which rank a thread is.
    module._world, handlers["env"] = _World(), stores.rendezvous
    isolate_names = vars(c10d)["_set_thread_isolation_mode"]
    isolate_names(True)
    try:
        yield
    finally:
        isolate_names(False)
        module._world, handlers["env"], sys.excepthook = before


def _start_devices(count: int) -> None:
    if ranks.are_threads() or dist.is_initialized() or not ranks.place().is_alone:
        raise RuntimeError("launch: a process that is already a rank of a job cannot start threads")
    if not _C.is_running():
        descriptions.requested_cpu_devices = count
    if (available := _C.device_count()) < count:
        raise ValueError(
            f"launch: {count} threads need a device each, but this process has {available}. On the "
            "CPU, set CPU_NUM_DEVICES before the first xla tensor is made"
        )


def run(count: int, function: Callable[[int], _Result]) -> list[_Result]:
    """Returns `function(rank)` for each rank, or raises the error that came first."""
    _start_devices(count)
    results: dict[int, _Result] = {}
    errors: list[BaseException] = []
    ended = threading.Semaphore(0)

    def run_rank(rank: int) -> None:
        try:
            _C.set_device(rank)
            # On autograd's own threads, a hook would not find this rank's groups.
            torch.autograd.set_multithreading_enabled(False)
            results[rank] = function(rank)
            steps.finish_rank()
        except BaseException as error:
            if not isinstance(error, SystemExit) or error.code:
                error.add_note(f"It was raised on rank {rank}.")
                errors.append(error)
                steps.note_failure()
            with contextlib.suppress(RuntimeError):
                steps.finish_rank()
        finally:
            ended.release()

    threads = [
        threading.Thread(target=run_rank, args=(rank,), name=f"xla rank {rank}", daemon=True)
        for rank in range(count)
    ]
    with ranks.as_threads(count), _separate_groups():
        for thread in threads:
            thread.start()
        _wait_for(threads, ended)
    if errors:
        raise errors[0]
    return [results[rank] for rank in sorted(results)]


def _wait_for(threads: list[threading.Thread], ended: threading.Semaphore) -> None:
    """Passes Ctrl-C on to the ranks. A second one gives up on those that are stuck."""
    try:
        for _ in threads:  # An interrupted join would take its thread for ended.
            ended.acquire()
    except KeyboardInterrupt:
        for thread in filter(threading.Thread.is_alive, threads):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread.ident or 0), ctypes.py_object(KeyboardInterrupt)
            )
        raise
    finally:
        for thread in threads:
            thread.join()
