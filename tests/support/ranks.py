"""Runs a function on several fresh ranks, on loopback, with a timeout."""

import contextlib
import functools
import importlib
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from torch_pjrt import plugin, steps, stores
from torch_pjrt.distributed import threads

# Forking from a process that has imported torch, but not used the device, saves seconds a rank.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "torch_xla", "pytest"])

#: Whether ranks that use the device are threads of one fresh process.
as_threads = False
#: Variables for each fresh process.
extra_environment = {}


def _run_rank(module, name, arguments, backend):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if backend:
        dist.init_process_group(backend, init_method="xla://", timeout=timedelta(seconds=100))
    function = getattr(importlib.import_module(module), name)
    result = getattr(function, "body", function)(**arguments)
    steps.finish_rank()
    return result


def _run_process(reply, job, environment, prepare, thread_count):
    try:
        os.environ.update(environment)
        warnings.filterwarnings("error", ".*has no xla lowering")
        warnings.filterwarnings("ignore", ".*is deprecated")
        if prepare:
            prepare(int(environment["RANK"]))
        if thread_count:
            importlib.import_module(job[0])
            reply.send((None, threads.run(thread_count, lambda _: _run_rank(*job))))
        else:
            reply.send((None, _run_rank(*job)))
    except BaseException:
        reply.send((traceback.format_exc(), None))


def _skip_without_devices(count):
    if plugin.device_type() == "TPU":
        pytest.skip("this process holds the TPU's chips")
    needs_devices = plugin.device_type() == "CUDA" or (as_threads and plugin.device_type() != "CPU")
    if (
        needs_devices
        and "ABACUS_DEVICES" not in extra_environment
        and torch.xla.device_count() < count
    ):
        pytest.skip(f"it needs {count} devices")


def run_ranks(
    count, function, *, backend="xla", prepare=None, may_die=(), timeout=600, **arguments
):
    """Returns each rank's result. `prepare(rank)` runs before the group is made."""
    _skip_without_devices(count)
    thread_count = count if as_threads and backend != "gloo" else 0
    processes = 1 if thread_count else count
    job = (function.__module__, function.__name__, arguments, backend)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        replies = []
        for rank in range(processes):
            environment = {"TORCH_PJRT_EXECUTOR": os.environ.get("TORCH_PJRT_EXECUTOR", "")}
            environment |= extra_environment | {
                "RANK": str(rank),
                "LOCAL_RANK": str(rank),
                "WORLD_SIZE": str(processes),
                "LOCAL_WORLD_SIZE": str(processes),
                "GLOO_SOCKET_IFNAME": "lo",
                stores.FILE_VARIABLE: f"{folder}/store",
            }
            ours, theirs = _CONTEXT.Pipe(duplex=False)
            process = _CONTEXT.Process(
                target=_run_process, args=(theirs, job, environment, prepare, thread_count)
            )
            process.start()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            theirs.close()
            replies.append(ours)
        deadline = time.monotonic() + timeout
        outcomes = [_outcome(reply, deadline, r in may_die) for r, reply in enumerate(replies)]
    errors = [f"rank {rank}: {error}" for rank, (error, _) in enumerate(outcomes) if error]
    assert not errors, "\n".join(errors)
    return outcomes[0][1] if thread_count else [result for _, result in outcomes]


def _outcome(reply, deadline, may_die):
    if not reply.poll(max(deadline - time.monotonic(), 0)):
        return "timed out", None
    try:
        return reply.recv()
    except EOFError:
        return None if may_die else "died", None


def on_ranks(count, **options):
    """Makes a test run on every rank. Its parameters are passed along."""

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            run_ranks(count, body, **options, **arguments)

        test.body = body
        return test

    return decorate
