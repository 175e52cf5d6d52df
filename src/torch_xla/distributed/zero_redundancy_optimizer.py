"""PyTorch/XLA's ZeRO-1, over PyTorch's, which gives each parameter's state to one rank."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import optim

from torch_xla.distributed._clipping import clip_parts_
from torch_xla.distributed._groups import Groups, own_group


class ZeroRedundancyOptimizer(optim.ZeroRedundancyOptimizer):
    """Also averages the gradients, clips them, and steps in `optimizer_dtype`: float32 by default.

    The options for layouts, buckets, hooks and laziness have no effect.
    """

    # What PyTorch's stub leaves out.
    optim: torch.optim.Optimizer
    _all_params: list[Any]
    _optim_defaults: dict[str, Any]
    _param_to_rank: dict[torch.Tensor, int]
    _partition_parameters: Callable[[], list[list[dict[str, Any]]]]
    _sync_param_groups: Callable[..., None]
    _sync_params: Callable[[], None]

    def __init__(
        self,
        params: Any,
        optimizer_class: type[torch.optim.Optimizer],
        optimizer_dtype: torch.dtype | None = None,
        grad_clipping: bool = True,
        max_norm: float | None = None,
        pin_layout: bool = True,
        sharding_groups: Groups = None,
        grad_norm_groups: Groups = None,
        lazy_init: bool = False,
        bucket_cap_mb_all_gather: int = 0,
        bucket_cap_mb_reduce_scatter: int = 0,
        use_grad_acc_hook: bool = False,
        save_master_weights: bool = False,
        higher_cc_precision: bool = False,
        **defaults: Any,
    ) -> None:
        self.optimizer_dtype = optimizer_dtype or torch.float32
        self.grad_clipping, self.max_norm = grad_clipping, 1.0 if max_norm is None else max_norm
        self.save_master_weights = save_master_weights
        self.higher_cc_precision = higher_cc_precision
        #: Before clipping, in the last step.
        self.grad_norm: torch.Tensor | None = None
        self._optimizer_class = optimizer_class
        # For each parameter that this rank steps, what its optimizer has in its place.
        self._masters: dict[torch.Tensor, torch.Tensor] = {}
        group = own_group(sharding_groups)
        self._norm_groups = [group, *([own_group(grad_norm_groups)] if grad_norm_groups else [])]
        super().__init__(params, optimizer_class, group, **defaults)

    @property
    def base_optimizer(self) -> torch.optim.Optimizer:
        return self.optim

    def init_zero(self) -> None:
        """Takes up the parameters' present values, as after loading weights."""
        for parameter, master in self._masters.items():
            master.detach().copy_(parameter.detach())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self.initialized:
            self.optim.param_groups[-1] = self._with_masters(self.optim.param_groups[-1])

    def zero_grad(self, set_to_none: bool = False) -> None:
        super().zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            gradients = self._averaged_gradients()
            for parameter, master in self._masters.items():
                gradient = gradients.get(parameter)
                master.grad = None if gradient is None else gradient.to(master.dtype)
            if self.grad_clipping:
                own = [master.grad for master in self._masters.values() if master.grad is not None]
                self.grad_norm = clip_parts_(own, self.max_norm, 2.0, self._norm_groups)
            self._local_step(**kwargs)
            self.optim.zero_grad()
            self._publish_masters()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """This rank's share, which only the same rank of a job of the same size can load."""
        state = torch.optim.Optimizer.state_dict(self)
        state["base_state"] = self.optim.state_dict()["state"]
        state["shard"] = self.rank, self.world_size
        if self.save_master_weights:
            state["sharded_master_weights"] = [each.detach() for each in self._masters.values()]
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (shard := tuple(state_dict.get("shard", ()))) != (self.rank, self.world_size):
            raise ValueError(
                f"expected the state of rank {self.rank} of {self.world_size}, got "
                + ("that of rank {} of {}".format(*shard) if shard else "another optimizer's")
            )
        torch.optim.Optimizer.load_state_dict(self, state_dict)
        self.optim.load_state_dict(self.optim.state_dict() | {"state": state_dict["base_state"]})
        if (saved := state_dict.get("sharded_master_weights")) is None:
            self.init_zero()
            return
        for master, value in zip(self._masters.values(), saved, strict=True):
            master.detach().copy_(value)
        self._publish_masters()

    def _verify_same_dense_param_type(self) -> None:
        if others := {p.device for p in self._all_params if not p.is_xla}:
            raise ValueError(f"expected parameters on xla, got some on {others.pop()}")

    def _init_local_optimizer(self) -> None:
        groups = list(map(self._with_masters, self._partition_parameters()[self.rank]))
        self.optim = self._optimizer_class(groups, **self._optim_defaults)
        self._sync_param_groups(self.optim.param_groups, self.param_groups)

    def _with_masters(self, group: dict[str, Any]) -> dict[str, Any]:
        for parameter in group["params"]:  # Without a conversion, the two share their storage.
            master = parameter.detach().to(self.optimizer_dtype)
            self._masters[parameter] = torch.nn.Parameter(master)
        return group | {"params": [self._masters[parameter] for parameter in group["params"]]}

    def _averaged_gradients(self) -> dict[torch.Tensor, torch.Tensor]:
        """Each is right only on the rank that steps its parameter."""
        gradients = {}
        for parameter, owner in self._param_to_rank.items():
            if (own := parameter.grad) is not None:
                dtype = self.optimizer_dtype if self.higher_cc_precision else own.dtype
                gradients[parameter] = mean = own.to(dtype, copy=True)
                dist.reduce(mean, op=dist.ReduceOp.AVG, group=self.process_group, group_dst=owner)
        return gradients

    def _publish_masters(self) -> None:
        for parameter, master in self._masters.items():
            if master.dtype != parameter.dtype:
                parameter.detach().copy_(master.detach())
        self._sync_params()
