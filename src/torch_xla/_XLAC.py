"""The private functions that programs call on PyTorch/XLA's extension module."""

import hashlib
from collections.abc import Sequence

import torch
from torch.utils.weak import WeakIdKeyDictionary

from torch_pjrt import _C, device_module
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
    """Empty, since no tensor is sharded."""
    _storage_of(t)
    return ""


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
