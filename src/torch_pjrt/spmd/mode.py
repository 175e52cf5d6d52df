"""The mode in which `xla:0` stands for all of this process's devices."""

import os
import warnings

from torch_pjrt import _C, ranks, settings


def is_on() -> bool:
    return settings.spmd() or settings.auto_spmd()


def turn_on(auto: bool = False) -> None:
    """Tensors that exist already count as replicated."""
    _check_is_alone()
    os.environ["XLA_USE_SPMD"] = "1"
    if auto:
        os.environ["XLA_AUTO_SPMD"] = "1"
    apply_settings()


def apply_settings() -> None:
    if is_on():
        _check_is_alone()
    if settings.auto_spmd():
        warnings.warn(
            "auto-sharding chooses nothing: only what is marked, and what follows from the marks, "
            "is divided",
            stacklevel=1,
        )
    _C.set_spmd(is_on())


def require(call: str) -> None:
    if not is_on():
        raise RuntimeError(f"{call} needs SPMD: call torch_xla.runtime.use_spmd() first")
    _C.set_spmd(True)  # The variable may have been set after the runtime started.


def _check_is_alone() -> None:
    if (count := ranks.world_size()) > 1:
        raise NotImplementedError(
            f"SPMD expected one process that drives all the devices, got a job of {count} ranks. "
            "To divide a model among ranks, use torch.distributed.fsdp.fully_shard"
        )
