"""Where one program ends and the next begins."""

import sys
from weakref import WeakKeyDictionary

import torch

from torch_pjrt import _C

_syncs = 0
_syncs_at_last_step: WeakKeyDictionary[torch.optim.Optimizer, int] = WeakKeyDictionary()
_failed = False


def sync(wait: bool = False) -> None:
    """Launches all that has been recorded as one program. It changes speed, never results."""
    global _syncs
    _syncs += 1
    _C.increment("MarkStep")
    _C.sync(wait)


def wait() -> None:
    """Waits for the programs that have been launched, and raises their errors."""
    _C.wait(True)


def after_optimizer_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Ends the program, unless the training loop does that itself."""
    if torch.compiler.is_compiling() or not _C.is_running():
        return
    loop_syncs = _syncs_at_last_step.get(optimizer, 0) != _syncs
    _syncs_at_last_step[optimizer] = _syncs
    if not loop_syncs and any(p.is_xla for g in optimizer.param_groups for p in g["params"]):
        _C.sync(False)


def note_failure() -> None:
    """The process is about to end with an exception that the interpreter will not see."""
    global _failed
    _failed = True


def finish_process() -> None:
    """Gives the peers their collectives, and lets the plugin finish before it is torn down."""
    failed = _failed or (hasattr(sys, "last_value") and not hasattr(sys, "ps1"))
    try:
        _C.close_all_groups(failed)
    finally:
        _C.wait(not failed)


def at_exit() -> None:
    """A failure that no read or sync has raised must not pass for success."""
    try:
        finish_process()
    except (RuntimeError, IndexError) as error:
        print(f"torch-pjrt: work that was never waited for failed: {error}", file=sys.stderr)
        _C.fail_at_exit()
