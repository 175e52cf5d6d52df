"""The private functions that programs call on PyTorch/XLA's extension module."""

import hashlib
from collections.abc import Sequence

import torch
from torch.utils.weak import WeakIdKeyDictionary

from torch_pjrt import _C, device_module, settings
from torch_pjrt.spmd import manual, mode
from torch_pjrt.spmd import sharding as shardings
from torch_xla import _nested, backends
from torch_xla.debug import metrics

Tensors = Sequence[torch.Tensor]

_donation_marks = WeakIdKeyDictionary()


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    if not _nested.is_on_xla(tensor):
        raise RuntimeError(f"expected an xla tensor, got one on {tensor.device}")
    return tensor.untyped_storage()


def _get_xla_tensors_text(tensors: Tensors) -> str:
    """The pending ops that the tensors need. Like its kin, it runs nothing."""
    return _C.pending_graph(tensors, "text")


def _get_xla_tensors_dot(tensors: Tensors) -> str:
    return _C.pending_graph(tensors, "dot")


def _get_xla_tensors_hlo(tensors: Tensors) -> str:
    return _C.pending_graph(tensors, "hlo")


def _get_graph_hash(tensors: Tensors) -> bytes:
    """The same for the same graph, in any process."""
    text = _C.pending_graph(tensors, "stablehlo", source_lines=False)
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _xla_get_tensor_id(tensor: torch.Tensor) -> int:
    """Tensors that share a storage share it, which is how libraries find tied weights."""
    storage = _storage_of(tensor)
    return storage.data_ptr() or storage._cdata


def _unsafe_buffer_pointer(tensor: torch.Tensor) -> int:
    """The address of the device buffer that holds the tensor's storage, once it is computed."""
    return _C.buffer_address(tensor)


def _xla_sync_multi(
    tensors: Tensors, devices: Sequence[str], wait: bool = True, sync_xla_data: bool = True
) -> None:
    """Launches all that is recorded if any of the tensors needs it. It is not a step."""
    if "pending" in map(_C.state_of, filter(_nested.is_on_xla, tensors)):
        _C.sync(wait, "some tensors were asked for")
    elif wait:
        _C.wait(True)


def _xla_warm_up_cache(tensors: Tensors, devices: Sequence[str]) -> None:
    """Compiles the program that a sync would launch now."""
    _C.compile_pending()


def _clear_pending_irs(device: device_module.Device) -> None:
    """Reading a tensor that the discarded ops would have written is an error."""
    with device_module.device(device or None):
        _C.discard_pending()


def _get_xla_sharding_spec(t: torch.Tensor) -> str:
    """In XLA's spelling. It is empty outside SPMD, and for a pending tensor that has no mark."""
    _storage_of(t)
    found = _C.sharding_of(t) if mode.is_on() else None
    return found[0] if found else ""


def _get_xla_sharding_specs(tensors: Tensors) -> list[str]:
    return [_get_xla_sharding_spec(t) for t in tensors]


def _get_xla_sharding_type(t: torch.Tensor) -> int | None:
    """A value of ShardingType."""
    if "last_tile_dim_replicate" in (spec := _get_xla_sharding_spec(t)):
        return 5
    return {"": None, "{replicated}": 0, "{manual}": 4}.get(spec, 3)


def _xla_mark_sharding(t: torch.Tensor, op_sharding: shardings.Sharding) -> None:
    mode.require("_xla_mark_sharding")
    shardings.mark(t, op_sharding)


def _global_tensor_from_cpu_shards(
    shards: Tensors, op_sharding: shardings.Sharding, global_shape: Sequence[int] | None = None
) -> torch.Tensor:
    if global_shape is None:
        axes = zip(shards[0].shape, op_sharding.tiles, strict=True)
        global_shape = [size * tiles for size, tiles in axes]
    whole = shardings.join(shards, op_sharding, global_shape).to("xla")
    _xla_mark_sharding(whole, op_sharding)
    return whole


def _xla_spmd_reduce_scatter(
    kind: str, t: torch.Tensor, scale: float, dim: int, count: int, groups: Sequence[Sequence[int]]
) -> torch.Tensor:
    size = len(groups[0]) if groups else device_module.device_count()
    if count != size or t.size(dim) % count:
        raise ValueError(
            f"reduce_scatter: expected the group's size, {size}, as a divisor of {t.size(dim)}, "
            f"got {count}"
        )
    return manual.reduce(kind, t, scale, groups, dim)


def _get_xla_tensor_dimension_size(t: torch.Tensor, dim: int) -> torch.Tensor:
    """No size is dynamic here."""
    return torch.tensor(t.size(dim), dtype=torch.int32, device=t.device)


def _get_xla_tensor_debug_info(t: torch.Tensor) -> str:
    return (
        f"XLATensor {{\nTensorID: {_xla_get_tensor_id(t)}\nDevice: {t.device}\n"
        f"XLA Shape: {t.dtype} {list(t.shape)}\nStrides: {list(t.stride())}\n"
        f"Offset: {t.storage_offset()}\nState: {_C.state_of(t)}\n}}\n"
    )


def _set_buffer_donation(t: torch.Tensor, flag: bool) -> bool:
    """Only a note: a buffer is donated exactly when nothing refers to it any more."""
    _donation_marks[_storage_of(t)] = bool(flag)
    return True


def _get_buffer_donation(t: torch.Tensor) -> bool:
    return bool(_donation_marks.get(_storage_of(t), False))


def _xla_set_mat_mul_precision(p: str) -> None:
    backends.set_mat_mul_precision(p)


_xla_get_mat_mul_precision = backends.get_mat_mul_precision
_xla_metrics_report = metrics.metrics_report
_get_executed_fallback_ops = metrics.executed_fallback_ops
_get_xla_op_sharding = shardings.sharding_of
_xla_clear_sharding = shardings.clear
_xla_get_auto_sharding = settings.auto_spmd
_xla_spmd_all_reduce = manual.reduce
