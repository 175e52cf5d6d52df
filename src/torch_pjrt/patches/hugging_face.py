"""Accelerate and Transformers."""

import functools
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from torch_pjrt import distributed, steps
from torch_pjrt._import_hook import after_library_import


def apply() -> None:
    after_library_import("accelerate.accelerator", _start_from_the_first_ranks_weights)
    after_library_import("accelerate.utils.operations", _gather_without_a_sync)
    after_library_import("transformers.trainer", _make_the_optimizer_of_a_sharded_model)
    after_library_import("transformers.masking_utils", _build_masks_without_reading_them)


def _build_masks_without_reading_them(module: ModuleType) -> None:
    """A read would split the step in two, and make its program depend on the batch's padding."""
    if (is_tracing := getattr(module, "is_tracing", None)) is None:
        return

    def is_tracing_or_recording(tensor: Any = None) -> bool:
        return bool(is_tracing(tensor)) or getattr(tensor, "is_xla", False)

    vars(module)["is_tracing"] = is_tracing_or_recording


def _start_from_the_first_ranks_weights(module: ModuleType) -> None:
    """Elsewhere DDP sees to that. On xla, ranks that were seeded apart would train apart."""
    prepare = module.Accelerator.prepare_model

    @functools.wraps(prepare)
    def prepare_model(
        self: Any,
        model: torch.nn.Module,
        device_placement: bool | None = None,
        evaluation_mode: bool = False,
    ) -> Any:
        model = prepare(self, model, device_placement, evaluation_mode)
        if self.distributed_type != "XLA" or self.num_processes == 1 or evaluation_mode:
            return model
        if {(type(p), p.device.type) for p in model.parameters()} == {(torch.nn.Parameter, "xla")}:
            world = distributed.group_of(range(self.num_processes))
            for tensor in (*model.parameters(), *model.buffers()):
                world.broadcast(tensor.detach(), 0).wait()
            steps.end_step("Accelerate prepared a model")
        return model

    module.Accelerator.prepare_model = prepare_model


def _gather_without_a_sync(module: ModuleType) -> None:
    """The Trainer gathers a count of tokens in each step, which would end a program."""
    if (xm := getattr(module, "xm", None)) is not None:
        vars(module)["xm"] = SimpleNamespace(**vars(xm) | {"mark_step": lambda: None})


def _make_the_optimizer_of_a_sharded_model(module: ModuleType) -> None:
    """With `fsdp_config={"xla": True}` the Trainer puts that off, and then never does it."""
    wrap = module.Trainer._wrap_model

    @functools.wraps(wrap)
    def wrap_model(self: Any, model: Any, training: bool = True, *args: Any, **kwargs: Any) -> Any:
        wrapped = wrap(self, model, training, *args, **kwargs)
        if training and getattr(self, "is_fsdp_xla_enabled", False) and self.optimizer is None:
            self.create_optimizer()
        return wrapped

    module.Trainer._wrap_model = wrap_model
