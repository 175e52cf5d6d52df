"""Transformers and its Trainer."""

import copy
import functools
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch

from torch_pjrt import _C, steps
from torch_pjrt.patches import guest
from torch_pjrt.patches.registry import Edits, Replace, patch

_is_saving_a_model = ContextVar("is_saving_a_model", default=False)


# Each module is patched once it has been imported, and not the function's own module: so they all
# import torch_xla, and a job on xla may follow one on the CPU.
@patch(
    "transformers",
    "transformers.integrations.integration_utils",
    "transformers.integrations.tpu",
    "transformers.trainer",
    "transformers.trainer_pt_utils",
    "transformers.trainer_utils",
    "transformers.training_args",
)
def follow_accelerates_choice_of_device(module: ModuleType) -> Edits:
    """A Trainer on another device would log, save and wait for its ranks through `torch_xla`."""
    is_in_use = guest.only_for_its_jobs(module.is_torch_xla_available)

    @functools.wraps(is_in_use)
    def is_torch_xla_available(*args: Any, **kwargs: Any) -> bool:
        return not _is_saving_a_model.get() and is_in_use(*args, **kwargs)

    yield Replace(module, "is_torch_xla_available", is_torch_xla_available)


@patch("transformers.training_args")
def accept_bfloat16_after_a_job_on_the_cpu(module: ModuleType) -> Edits:
    """`bf16=True` is checked before the device is chosen, while the last job's choice stands."""
    has_gpu, is_installed = module.is_torch_bf16_gpu_available, hasattr(module, "xm")

    @functools.wraps(has_gpu)
    def has_bfloat16(*args: Any, **kwargs: Any) -> bool:
        return has_gpu(*args, **kwargs) or (is_installed and guest.is_the_default())

    yield Replace(module, "is_torch_bf16_gpu_available", has_bfloat16)


@patch("transformers.masking_utils")
def build_masks_without_reading_them(module: ModuleType) -> Edits:
    """A read would split the step in two, and make its program depend on the batch's padding."""
    is_tracing = module.is_tracing

    @functools.wraps(is_tracing)
    def is_tracing_or_recording(*args: Any, **kwargs: Any) -> bool:
        return bool(is_tracing(*args, **kwargs)) or any(
            getattr(each, "is_xla", False) for each in (*args, *kwargs.values())
        )

    yield Replace(module, "is_tracing", is_tracing_or_recording)


@patch("transformers.trainer")
def make_the_optimizer_of_a_sharded_model(module: ModuleType) -> Edits:
    """With `fsdp_config={"xla": True}` the Trainer puts that off, and then never does it."""
    wrap = module.Trainer._wrap_model

    @functools.wraps(wrap)
    def wrap_model(self: Any, model: Any, training: bool = True, *args: Any, **kwargs: Any) -> Any:
        wrapped = wrap(self, model, training, *args, **kwargs)
        if training and getattr(self, "is_fsdp_xla_enabled", False) and self.optimizer is None:
            self.create_optimizer()
        return wrapped

    yield Replace(module.Trainer, "_wrap_model", wrap_model)


@patch("transformers.trainer")
def save_models_as_on_other_devices(module: ModuleType) -> Edits:
    """The path for xla leaves out the collator's tokenizer, and a subclass's own `_save`. Under
    SPMD it leaves out the model's config too."""
    save = module.Trainer.save_model

    @functools.wraps(save)
    def save_model(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.args.device.type != "xla" or getattr(self, "is_fsdp_xla_v1_enabled", False):
            return save(self, *args, **kwargs)
        # The rank that writes may need the others' collectives.
        steps.end_step("the Trainer saved a model")
        before, model = _is_saving_a_model.set(True), self.model
        self.model = getattr(model, "_orig_module", model)
        try:
            return save(self, *args, **kwargs)
        finally:
            self.model = model
            _is_saving_a_model.reset(before)

    yield Replace(module.Trainer, "save_model", save_model)


@patch("transformers.trainer")
def resume_checkpoints_of_other_devices(module: ModuleType) -> Edits:
    """They hold no state for xla's generator, which then goes on from the run's seed."""
    load = module.Trainer._load_rng_state

    @functools.wraps(load)
    def load_rng_state(*args: Any, **kwargs: Any) -> None:
        try:
            load(*args, **kwargs)
        except KeyError as error:  # The host's generators have been restored by then.
            if error.args != ("xla",):
                raise

    yield Replace(module.Trainer, "_load_rng_state", load_rng_state)


@patch("transformers.generation.utils")
def generate_with_a_static_cache(module: ModuleType) -> Edits:
    """Without the CPU's interpreter, a cache that grows would compile the model for each token."""
    mixin = module.GenerationMixin
    prepare_cache = mixin._prepare_cache_for_generation
    prepare_inputs = mixin.prepare_inputs_for_generation
    update = mixin._update_model_kwargs_for_generation

    def compiles_all(model: Any) -> bool:
        return model.device.type == "xla" and not _C.is_cpu()

    @functools.wraps(prepare_cache)
    def prepare_static_cache(
        self: Any,
        generation_config: Any,
        model_kwargs: dict[str, Any],
        generation_mode: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        is_free = generation_config.cache_implementation is None and not any(
            isinstance(each, module.Cache) for each in model_kwargs.values()
        )
        suits = (
            getattr(self, "_can_compile_fullgraph", False) and not generation_config.is_assistant
        )
        if (
            is_free
            and suits
            and generation_mode in ("greedy_search", "sample")
            and compiles_all(self)
        ):
            generation_config = copy.copy(generation_config)
            generation_config.cache_implementation = "static"
            generation_config.max_cache_len = (
                1 << max(generation_config.max_length - 1, 255).bit_length()
            )
        return prepare_cache(
            self, generation_config, model_kwargs, generation_mode, *args, **kwargs
        )

    # The tokens so far grow too, so these two give the model a program to itself.
    @functools.wraps(prepare_inputs)
    def prepare_inputs_apart(self: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = prepare_inputs(self, *args, **kwargs)
        if compiles_all(self):
            for name, each in inputs.items():
                if isinstance(each, torch.Tensor) and each.untyped_storage().nbytes() > each.nbytes:
                    inputs[name] = each.clone()
            steps.end_step("generate prepared the model's inputs")
        return inputs

    @functools.wraps(update)
    def update_apart(self: Any, *args: Any, **kwargs: Any) -> Any:
        if compiles_all(self):
            steps.end_step("generate ran the model")
        return update(self, *args, **kwargs)

    yield Replace(mixin, "_prepare_cache_for_generation", prepare_static_cache)
    yield Replace(mixin, "prepare_inputs_for_generation", prepare_inputs_apart)
    yield Replace(mixin, "_update_model_kwargs_for_generation", update_apart)
