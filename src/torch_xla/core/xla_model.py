"""PyTorch/XLA's `xm`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TextIO

import torch
from torch.types import FileLike

import torch_pjrt
from torch_pjrt import _C, device_module
from torch_xla import _XLAC, _closures, _nested, _steps, runtime
from torch_xla.core._channels import *  # noqa: F403
from torch_xla.core._collectives import *  # noqa: F403
from torch_xla.core._collectives import Groups, _average_, collective_broadcast
from torch_xla.core._devices import *  # noqa: F403
from torch_xla.core._host_collectives import *  # noqa: F403
from torch_xla.core._rates import *  # noqa: F403


def mark_step(wait: bool = False, reset_scope: bool = True) -> None:
    _steps.sync(wait, reset_scope)


def wait_device_ops(devices: Sequence[str] = ()) -> None:
    torch_pjrt.wait()


def add_step_closure(
    closure: Callable[..., object], args: Sequence[object] = (), run_async: bool = False
) -> None:
    """Calls `closure(*args)` after the next sync, on a background thread if `run_async`."""
    _closures.add(closure, args, run_async)


def unlazy(tensors: Sequence[torch.Tensor]) -> None:
    """Computes the tensors, with all else that is recorded, and waits for them."""
    _XLAC._xla_sync_multi(tensors, devices=[], wait=True)


def optimization_barrier_(tensors: Sequence[torch.Tensor]) -> None:
    """Keeps the compiler from moving work on the tensors across this point."""
    _C.fence(list(tensors))


def get_stablehlo(tensors: Sequence[torch.Tensor] | None = None) -> str:
    """The pending ops that the tensors need, or all of them, as StableHLO and nothing else."""
    return _C.pending_graph(tensors, "stablehlo")


def get_stablehlo_bytecode(tensors: Sequence[torch.Tensor] | None = None) -> bytes:
    """The text, encoded: MLIR's parser takes either."""
    return get_stablehlo(tensors).encode()


def xrt_world_size(defval: int = 1) -> int:
    return runtime.world_size()


def get_ordinal(defval: int = 0) -> int:
    return runtime.global_ordinal()


def get_local_ordinal() -> int:
    return runtime.local_ordinal()


def is_master_ordinal(local: bool = True) -> bool:
    return (runtime.local_ordinal() if local else runtime.global_ordinal()) == 0


def master_print(
    *args: object, fd: TextIO | None = None, local: bool = False, flush: bool = False
) -> None:
    if is_master_ordinal(local):
        print(*args, file=fd or sys.stdout, flush=flush)


def send_cpu_data_to_device(
    datas: Any, device: torch.device | str, input_sharding: object = None
) -> Any:
    """A copy with its tensors on the device. A bare tensor comes back in a list."""
    device_module.index_of(device)
    return _nested.to_device([datas] if torch.is_tensor(datas) else datas, device, input_sharding)


class ToXlaTensorArena:
    """Converts, in one call, the tensors that `select_fn` chooses from nested data."""

    def __init__(
        self,
        convert_fn: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]],
        select_fn: Callable[[Any], bool],
    ) -> None:
        self._convert, self._select = convert_fn, select_fn

    def transform(self, inputs: Any) -> Any:
        chosen: list[torch.Tensor] = []
        _nested.rewrite(inputs, self._select, chosen.append)
        converted = iter(self._convert(chosen) if chosen else ())
        return _nested.rewrite(inputs, self._select, lambda _: next(converted))


def _maybe_convert_to_cpu(data: Any, convert: bool = True) -> Any:
    """Launches the work either way, since a rank that converts may need this one's collectives."""
    _C.sync(False, "tensors were copied to the CPU")
    return _nested.to_cpu(data) if convert else data


def save(
    data: Any, file_or_path: FileLike, master_only: bool = True, global_master: bool = False
) -> None:
    """Every rank calls it. Each host's first rank writes CPU copies, or only the job's first."""
    writes = not master_only or is_master_ordinal(local=not global_master)
    on_cpu = _maybe_convert_to_cpu(data, convert=writes)
    if writes:
        torch.save(on_cpu, file_or_path)


def _fetch_gradients(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """But for those that are sharded over all ranks, which have been reduced already."""
    gradients: list[torch.Tensor] = []
    for gradient in (p.grad for group in optimizer.param_groups for p in group["params"]):
        if gradient is None:
            continue
        if not hasattr(gradient, "device_mesh"):
            gradients.append(gradient.data)
        elif gradient.device_mesh.size() < runtime.world_size():
            gradients.append(gradient.detach().to_local())
    return gradients


def reduce_gradients(
    optimizer: torch.optim.Optimizer, groups: Groups = None, pin_layout: bool = True
) -> None:
    """Averages the gradients over this rank's group, in place."""
    _average_(_fetch_gradients(optimizer), groups)


def optimizer_step(
    optimizer: torch.optim.Optimizer,
    barrier: bool = False,
    optimizer_args: Mapping[str, Any] | None = None,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Any:
    """Averages the gradients, steps, and syncs if `barrier`. Returns what the step returned."""
    reduce_gradients(optimizer, groups, pin_layout)
    loss = optimizer.step(**(optimizer_args or {}))
    if barrier:
        _steps.sync()
    return loss


def broadcast_master_param(model: torch.nn.Module) -> None:
    collective_broadcast([*model.parameters(), *model.buffers()])
    _steps.sync()
