"""PyTorch/XLA's launchers, which hand the ranks' results and exceptions back to the caller."""

import contextlib
import functools
import os
import pickle
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

import torch_pjrt
from torch_pjrt import _C, device_module
from torch_pjrt.distributed import threads
from torch_xla import _closures, runtime

_FIRST_ERROR = "error"


def launch(
    fn: Callable[..., object],
    args: Sequence[object] = (),
    start_method: str = "spawn",
    debug_single_process: bool = False,
) -> None:
    """Calls `fn(index, *args)` on each rank: one for each device, or those of torchrun."""
    if dist.is_torchelastic_launched():
        _to_the_end(fn, runtime.local_ordinal(), *args)
    else:
        spawn(fn, args, 1 if debug_single_process else None, start_method=start_method)


def spawn(
    fn: Callable[..., object],
    args: Sequence[object] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> None:
    """Calls `fn(ordinal, *args)` for each device, or just here if `nprocs` is 1.

    Each rank is a process, or a thread of this one if `start_method` is "thread".
    """
    if nprocs not in (None, 1):
        raise ValueError(
            f"spawn: expected nprocs of None or 1, got {nprocs}; CPU_NUM_DEVICES sets the ranks"
        )
    call = functools.partial(_call_with_ordinal, fn, args)
    if nprocs == 1:
        _to_the_end(call)
    else:
        run_on_ranks(call, start_method)


def _call_with_ordinal(fn: Callable[..., object], args: Sequence[object]) -> None:
    fn(runtime.global_ordinal(), *args)


def run_on_ranks(call: Callable[[], Any], start_method: str) -> dict[int, Any]:
    """Each rank's result, by its ordinal."""
    if runtime.is_spmd():
        raise NotImplementedError("launch: under SPMD this process drives all the devices")
    if dist.is_torchelastic_launched():
        return {runtime.global_ordinal(): _to_the_end(call)}
    if start_method == "thread":
        count = device_module.device_count()
        return dict(enumerate(threads.run(count, lambda _: _to_the_end(call))))
    if _C.is_running():
        raise RuntimeError(
            "the runtime is already initialized: start the ranks before making any xla tensor"
        )
    with tempfile.TemporaryDirectory(prefix="torch-xla-") as name:
        folder = Path(name)
        try:
            torch_pjrt.launch(_run_rank, (call, folder), start_method=start_method)
        except (ProcessRaisedException, ProcessExitedException) as failure:
            if (original := _first_error(folder)) is None:
                raise
            raise original from failure
        results = {int(path.stem): path for path in folder.glob("*.result")}
        return {rank: pickle.loads(results[rank].read_bytes()) for rank in sorted(results)}


def _to_the_end(call: Callable[..., Any], *args: object) -> Any:
    result = call(*args)
    _closures.finish()
    return result


def _run_rank(rank: int, call: Callable[[], Any], folder: Path) -> None:
    try:
        (folder / f"{rank}.result").write_bytes(pickle.dumps(_to_the_end(call)))
    except Exception as error:
        # The first is the cause: the other ranks fail because this one has.
        with contextlib.suppress(Exception):
            (folder / f"{rank}.error").write_bytes(pickle.dumps(error))
            os.link(folder / f"{rank}.error", folder / _FIRST_ERROR)
        raise


def _first_error(folder: Path) -> Exception | None:
    """Nothing if a rank was killed, or its exception does not survive pickling."""
    try:
        error: Exception = pickle.loads((folder / _FIRST_ERROR).read_bytes())
    except Exception:
        return None
    return error
