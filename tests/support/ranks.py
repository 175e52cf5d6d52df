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

import torch
import torch.distributed as dist

from torch_pjrt import distributed, steps

# Forking from a process that has imported torch, but not used the device, saves seconds a rank.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "torch_xla", "pytest"])


def _run_rank(reply, module, name, arguments, environment, backend, prepare):
    try:
        os.environ.update(environment)
        torch.set_num_threads(1)
        torch.manual_seed(0)
        warnings.filterwarnings("error", ".*has no xla lowering")
        warnings.filterwarnings("ignore", ".*is deprecated")
        if prepare:
            prepare(int(environment["RANK"]))
        if backend:
            dist.init_process_group(backend, init_method="xla://", timeout=timedelta(seconds=100))
        function = getattr(importlib.import_module(module), name)
        result = getattr(function, "body", function)(**arguments)
        steps.finish_process()
        reply.send((None, result))
    except BaseException:
        reply.send((traceback.format_exc(), None))


def run_ranks(
    count, function, *, backend="xla", prepare=None, may_die=(), timeout=200, **arguments
):
    """Returns each rank's result. `prepare(rank)` runs before the group is made."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        replies = []
        for rank in range(count):
            environment = {
                "RANK": str(rank),
                "LOCAL_RANK": str(rank),
                "WORLD_SIZE": str(count),
                "LOCAL_WORLD_SIZE": str(count),
                "GLOO_SOCKET_IFNAME": "lo",
                distributed.STORE_VARIABLE: f"{folder}/store",
            }
            ours, theirs = _CONTEXT.Pipe(duplex=False)
            job = (function.__module__, function.__name__, arguments, environment, backend, prepare)
            process = _CONTEXT.Process(target=_run_rank, args=(theirs, *job))
            process.start()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            theirs.close()
            replies.append(ours)
        deadline = time.monotonic() + timeout
        outcomes = [_outcome(reply, deadline, r in may_die) for r, reply in enumerate(replies)]
    errors = [f"rank {rank}: {error}" for rank, (error, _) in enumerate(outcomes) if error]
    assert not errors, "\n".join(errors)
    return [result for _, result in outcomes]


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
