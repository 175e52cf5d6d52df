"""Splices a JAX function's StableHLO into the program."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from torch_pjrt import _C
from torch_pjrt.compile import mlir
from torch_xla import runtime


class _Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class _Lowered(NamedTuple):
    symbol: str
    functions: str
    #: JAX narrows 64-bit types, unless it is told otherwise.
    dtypes: list[torch.dtype]
    results: list[_Array]
    structure: Any


def _described(array: Any) -> _Array:
    return _Array(array.shape, getattr(torch, array.dtype.name))


@functools.lru_cache(maxsize=1024, typed=True)
def _lower(function: Callable[..., Any], structure: pytree.TreeSpec, *leaves: Any) -> _Lowered:
    import jax

    def flat(*arrays: Any) -> Any:
        remaining = iter(arrays)
        args, kwargs = structure.unflatten(
            [next(remaining) if isinstance(leaf, _Array) else leaf for leaf in leaves]
        )
        return function(*args, **kwargs)

    def abstract(array: _Array) -> Any:
        dtype = jax.numpy.dtype(str(array.dtype).removeprefix("torch."))
        return jax.ShapeDtypeStruct(array.shape, jax.dtypes.canonicalize_dtype(dtype))

    arguments = [abstract(leaf) for leaf in leaves if isinstance(leaf, _Array)]
    # Lowering for a named platform starts none of JAX's own clients, which would take the device.
    platform = {"CUDA": "cuda", "TPU": "tpu"}.get(runtime.device_type() or "", "cpu")
    traced = jax.jit(flat, keep_unused=True).trace(*arguments)
    results, result_structure = jax.tree.flatten(traced.out_info)
    symbol, functions = mlir.private_functions(
        traced.lower(lowering_platforms=(platform,)).as_text()
    )
    dtypes = [_described(each).dtype for each in arguments]
    return _Lowered(symbol, functions, dtypes, list(map(_described, results)), result_structure)


def call_jax(
    jax_func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    name: str | None = None,
    override_hash: object = None,
) -> Any:
    """Calls a function that `jax.jit` takes, on trees of xla tensors. It has no gradient.

    It is traced once for each set of shapes and of other arguments.
    """
    leaves, structure = pytree.tree_flatten((tuple(args), dict(kwargs or {})))
    tensors = [leaf for leaf in leaves if torch.is_tensor(leaf)]
    key = [_Array(tuple(x.shape), x.dtype) if torch.is_tensor(x) else x for x in leaves]
    is_hashable = all(isinstance(leaf, Hashable) for leaf in (jax_func, *key))
    lowered = (_lower if is_hashable else _lower.__wrapped__)(jax_func, structure, *key)
    operands = [x.detach().to(dtype) for x, dtype in zip(tensors, lowered.dtypes, strict=True)]
    callee = f"callee = {lowered.symbol}"
    results = _C.raw_op("func.call", operands, lowered.results, callee, lowered.functions, False)
    return lowered.structure.unflatten(results)
