"""A wrapper that applies fully_shard to itself, and whose state dict is this rank's shards."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from torch_xla.distributed._clipping import clip_parts_
from torch_xla.distributed._groups import Groups, own_group
from torch_xla.distributed.fsdp.wrap import wrap_children


class _Wrapper(nn.Module):
    """Stands for its one child."""

    @property
    def module(self) -> nn.Module:
        return next(self.children())

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or not vars(self).get("_modules"):
                raise
            return getattr(self.module, name)

    def __getitem__(self, index: Any) -> Any:
        return self.module[index]  # type: ignore[index]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class XlaFullyShardedDataParallel(_Wrapper):
    """It averages the gradients itself. The original is `module.module`, as in PyTorch/XLA.

    The options for flattening, barriers, layouts and buckets have no effect.
    """

    def __init__(
        self,
        module: nn.Module,
        reshard_after_forward: bool = True,
        flatten_parameters: bool = False,
        execute_sharding_on_init: bool = True,
        optimization_barrier_in_forward: bool = True,
        optimization_barrier_in_backward: bool = True,
        sync_on_finalization: bool = False,
        disable_reshard_on_root: bool = True,
        compute_dtype: torch.dtype | None = None,
        buffer_dtype: torch.dtype | None = None,
        fp32_reduce_scatter: bool = False,
        sharding_groups: Groups = None,
        sharding_rank: int | None = None,
        sharding_world_size: int | None = None,
        shard_param_on_dim_0: bool = False,
        pin_layout_in_collective_ops: bool = True,
        reduce_scatter_bucket_size_mb: int = 0,
        coalesce_all_gather_ops: bool = False,
        auto_wrap_policy: Callable[..., bool] | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        param_init_fn: Callable[[nn.Module], object] | None = None,
    ) -> None:
        if isinstance(module, XlaFullyShardedDataParallel):
            raise RuntimeError("expected a module to wrap, got one that is wrapped already")
        super().__init__()
        group = own_group(sharding_groups)
        self._group, self.rank, self.world_size = group, group.rank(), group.size()
        if sharding_rank not in (None, self.rank) or sharding_world_size not in (
            None,
            group.size(),
        ):
            raise ValueError(
                f"sharding_groups make this rank {self.rank} of {self.world_size}, "
                f"but got sharding_rank={sharding_rank}, sharding_world_size={sharding_world_size}"
            )
        if auto_wrap_policy is not None:
            wrap = functools.partial(
                auto_wrapper_callable or XlaFullyShardedDataParallel,
                reshard_after_forward=reshard_after_forward,
                compute_dtype=compute_dtype,
                buffer_dtype=buffer_dtype,
                fp32_reduce_scatter=fp32_reduce_scatter,
                sharding_groups=sharding_groups,
                param_init_fn=param_init_fn,
            )
            # A tied parameter is left to a module that has all its uses.
            tied = _tied(module)
            wrap_children(
                module,
                auto_wrap_policy,
                wrap,
                XlaFullyShardedDataParallel,
                lambda child: all(tied[key] <= count for key, count in _uses_of(child).items()),
            )
        _materialize(module, param_init_fn)
        self._fsdp_wrapped_module = _Wrapper()
        self._fsdp_wrapped_module._fpw_module = module
        self._reduces = True
        scalars = self._replicate_scalars()
        reduce_dtype = torch.float32 if fp32_reduce_scatter else None
        # None reshards all but the root.
        reshards = reshard_after_forward and (None if disable_reshard_on_root else True)
        fully_shard(
            self,
            mesh=DeviceMesh.from_group(group, "xla"),
            reshard_after_forward=reshards,
            mp_policy=MixedPrecisionPolicy(compute_dtype, reduce_dtype),
            ignored_params=scalars,
        )
        for buffer in self.buffers():
            if buffer.is_floating_point() and (dtype := buffer_dtype or compute_dtype):
                buffer.data = buffer.to(dtype)
        for parameter in self.parameters():
            parameter._is_sharded = True  # type: ignore[attr-defined]  # Lightning checks it.
        self.register_state_dict_post_hook(_keep_own_shards)
        self.register_load_state_dict_pre_hook(_take_own_shards)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients accumulate whole, and are reduced by the first backward pass outside."""
        before = self._reduces
        self._reduces = False
        self.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            self._reduces = before
            self.set_requires_gradient_sync(before)

    @torch.no_grad()
    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, groups: Groups = None
    ) -> torch.Tensor:
        """Returns the norm over all shards, or over those of the ranks in `groups`."""
        gradients = [p.grad for p in self.parameters() if p.grad is not None]
        parts = [each.to_local() for each in gradients if isinstance(each, DTensor)]
        replicated = [each for each in gradients if not isinstance(each, DTensor)]
        group = own_group(groups) if groups else self._group
        return clip_parts_(parts, max_norm, float(norm_type), [group], replicated)

    def get_shard_metadata(self) -> dict[str, Any]:
        """What consolidation needs beside the state dict."""
        shapes = {name: tuple(p.shape) for name, p in _sharded_parameters(self).items()}
        return {"shard_info": shapes, "world_size": self.world_size, "rank": self.rank}

    def _replicate_scalars(self) -> set[nn.Parameter]:
        """fully_shard refuses them."""
        scalars = [p for p in self.parameters() if p.dim() == 0]
        average = functools.partial(_average_gradient, self._group)
        for scalar in scalars:
            scalar.data = scalar.to("xla")
            if scalar.requires_grad and not hasattr(scalar, "_is_sharded"):
                scalar.register_post_accumulate_grad_hook(average)
        return set(scalars)


def _average_gradient(group: dist.ProcessGroup, parameter: torch.Tensor) -> None:
    dist.all_reduce(parameter.grad, dist.ReduceOp.AVG, group)


def _sharded_parameters(wrapper: nn.Module, prefix: str = "") -> dict[str, DTensor]:
    for module in wrapper.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # A forward pass without a backward one leaves the root whole.
    named = wrapper.named_parameters(prefix.removesuffix("."), remove_duplicate=False)
    return {name: parameter for name, parameter in named if isinstance(parameter, DTensor)}


def _keep_own_shards(_wrapper: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    for name, value in state.items():
        if name.startswith(prefix) and isinstance(value, DTensor):
            state[name] = value.to_local()


def _take_own_shards(wrapper: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for name, like in _sharded_parameters(wrapper, prefix).items():
        if name not in state or isinstance(state[name], DTensor):
            continue
        if state[name].shape != like.to_local().shape:
            raise ValueError(
                f"{name}: expected this rank's shard, of {like.to_local().shape}, "
                f"got {state[name].shape}"
            )
        state[name] = DTensor.from_local(
            state[name], like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        )


def _uses_of(module: nn.Module) -> Counter[torch.Tensor]:
    return Counter(p for _, p in module.named_parameters(remove_duplicate=False))


def _tied(module: nn.Module) -> Counter[torch.Tensor]:
    """Holding the others too would keep them whole until all are wrapped."""
    return Counter({p: count for p, count in _uses_of(module).items() if count > 1})


def _materialize(module: nn.Module, initialize: Callable[[nn.Module], object] | None) -> None:
    if not any(p.is_meta for p in module.parameters()):
        return
    if initialize is not None:
        initialize(module)
        return
    for part in module.modules():
        if any(p.is_meta for p in part.parameters(recurse=False)):
            part.to_empty(device="xla", recurse=False).reset_parameters()  # type: ignore[operator]
