"""FSDP by marks: the partitioner gathers each weight where it is needed."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torch_pjrt.spmd import sharding as shardings
from torch_xla.distributed.fsdp.wrap import wrap_children
from torch_xla.distributed.spmd._marks import mark_sharding
from torch_xla.distributed.spmd._mesh import Mesh, given_or_global

_INNER = "_orig_module."


class SpmdFullyShardedDataParallel(nn.Module):
    """Divides each parameter's largest axis over `fsdp`. State dicts have the module's own keys."""

    def __init__(
        self,
        module: nn.Module,
        *,
        mesh: Mesh | None = None,
        shard_output: Callable[[Any, Mesh], object] | None = None,
        auto_wrap_policy: Callable[..., bool] | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        extra_data_axis: str | None = None,
    ) -> None:
        name = type(self).__name__
        if isinstance(module, SpmdFullyShardedDataParallel):
            raise RuntimeError(f"{name}: the module is wrapped already")
        if type(module).forward is nn.Module.forward and "forward" not in vars(module):
            raise RuntimeError(f"{name}: expected a module with a forward, got {type(module)}")
        mesh = given_or_global(name, mesh)
        batch_axes = ("fsdp",) if extra_data_axis is None else (extra_data_axis, "fsdp")
        if not set(batch_axes) <= set(mesh.axis_names or ()):
            raise ValueError(f"{name}: expected mesh axes {batch_axes}, got {mesh.axis_names}")
        super().__init__()
        self._mesh, self._batch_axes, self._shard_output = mesh, batch_axes, shard_output
        if auto_wrap_policy is not None:
            wrapper = auto_wrapper_callable or SpmdFullyShardedDataParallel
            extra: dict[str, Any] = (
                {} if auto_wrapper_callable else {"extra_data_axis": extra_data_axis}
            )
            wrap_children(
                module,
                auto_wrap_policy,
                lambda child: wrapper(child, mesh=mesh, shard_output=shard_output, **extra),
                SpmdFullyShardedDataParallel,
            )
        self._orig_module = module.to("xla")
        for parameter in module.parameters():
            _divide(parameter, mesh)
        self.register_state_dict_post_hook(_drop_prefix)
        self.register_load_state_dict_pre_hook(_add_prefix)

    @property
    def module(self) -> nn.Module:
        return self._orig_module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self._orig_module(*args, **kwargs)
        if self._shard_output is not None:
            self._shard_output(output, self._mesh)
        else:
            batch = _batch_in(output)
            if batch.dim() > 0:
                mark_sharding(batch, self._mesh, (self._batch_axes, *[None] * (batch.dim() - 1)))
        return output

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("_orig_module"), name)

    def __getitem__(self, key: Any) -> Any:
        return self._orig_module[key]  # type: ignore[index]


def _divide(parameter: nn.Parameter, mesh: Mesh) -> None:
    present = shardings.sharding_of(parameter)
    if parameter.dim() > 0 and not (present and present.is_tiled):
        largest = parameter.shape.index(max(parameter.shape))
        spec = ["fsdp" if axis == largest else None for axis in range(parameter.dim())]
        mark_sharding(parameter, mesh, spec)


def _batch_in(output: Any) -> torch.Tensor:
    if isinstance(output, tuple) and output:
        warnings.warn("only a tuple's first item is divided; pass shard_output", stacklevel=1)
        output = output[0]
    if not isinstance(output, torch.Tensor):
        raise RuntimeError(
            "SpmdFullyShardedDataParallel: expected a tensor as output, or a shard_output that "
            f"marks it, got {type(output).__name__}"
        )
    return output


def _rename(state: dict[str, Any], prefix: str, inner: str) -> None:
    for key in [key for key in state if key.startswith(prefix)]:
        state[prefix + inner + key.removeprefix(prefix).removeprefix(_INNER)] = state.pop(key)


def _drop_prefix(_module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    _rename(state, prefix, "")


def _add_prefix(_module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """PyTorch/XLA's keys, which have it, are taken too."""
    _rename(state, prefix, _INNER)
