"""Accelerate. Its xla path was written for TPUs alone, and lacks much that the others have.

With USE_TORCH_XLA=0 it leaves out the names that some of these patches would edit.
"""

import functools
import inspect
import os
import pickle
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from torch_pjrt import ranks, steps
from torch_pjrt.distributed import process_groups
from torch_pjrt.patches import guest
from torch_pjrt.patches.registry import Edits, Replace, patch


def _arguments(function: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The arguments of a call by their names, with the defaults."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def _is_on_xla(state: Any) -> bool:
    return bool(state.distributed_type == "XLA")


@patch("accelerate")
def take_only_the_jobs_meant_for_xla(package: ModuleType) -> Edits:
    """An importable `torch_xla` would win over `cpu=True`, a named backend and a GPU."""
    state, is_installed = package.PartialState, package.utils.is_torch_xla_available
    prepare = state._prepare_backend

    def wants_xla(call: dict[str, Any]) -> bool:
        if call.get("cpu") or package.utils.parse_flag_from_env("ACCELERATE_USE_CPU"):
            return False
        named = call.get("backend") or os.environ.get("ACCELERATE_TORCH_DEVICE")
        return named.partition(":")[0] == "xla" if named else guest.is_the_default()

    @functools.wraps(prepare)
    def prepare_backend(self: Any, *args: Any, **kwargs: Any) -> Any:
        # `has_the_job` reads this, and Accelerate then overwrites it with its own choice.
        self.backend = "xla" if wants_xla(_arguments(prepare, self, *args, **kwargs)) else None
        return prepare(self, *args, **kwargs)

    yield Replace(state, "_prepare_backend", prepare_backend)
    yield from guest.replace_everywhere(
        package, is_installed, guest.only_for_its_jobs(is_installed)
    )


@patch("accelerate")
def mix_precision_on_every_plugin(package: ModuleType) -> Edits:
    """On CUDA it would autocast CUDA's tensors, and on a TPU set a variable: both do nothing."""
    is_in_use, make_scaler = package.utils.is_torch_xla_available, package.utils.get_grad_scaler

    @functools.wraps(is_in_use)
    def is_in_use_on_no_special_plugin(*args: Any, **kwargs: Any) -> bool:
        return not any(_arguments(is_in_use, *args, **kwargs).values()) and is_in_use()

    @functools.wraps(make_scaler)
    def get_grad_scaler(distributed_type: Any = None, **options: Any) -> Any:
        if distributed_type == "XLA":
            return torch.amp.GradScaler("xla", **options)
        return make_scaler(distributed_type, **options)

    yield from guest.replace_everywhere(package, is_in_use, is_in_use_on_no_special_plugin)
    yield from guest.replace_everywhere(package, make_scaler, get_grad_scaler)


class _StateOfThisRank:
    """A class attribute that holds a dict for each rank."""

    def __init__(self, present: dict[str, Any]) -> None:
        self._of_process, self._of_thread = present, ranks.per_rank(dict[str, Any])

    def __get__(self, *_: object) -> dict[str, Any]:
        return self._of_thread() if ranks.are_threads() else self._of_process


@patch("accelerate.state")
def share_the_state_between_threads(module: ModuleType) -> Edits:
    """It takes every thread for a rank, so a helper thread would find no state and make its own."""
    for state in (module.PartialState, module.AcceleratorState, module.GradientState):
        yield Replace(state, "_shared_state", _StateOfThisRank(state._shared_state))


@patch("accelerate.state")
def number_the_ranks_of_a_host(module: ModuleType) -> Edits:
    """Off TPUs the local index is LOCAL_RANK or else -1, so a lone process is not the main one."""
    set_up = module.PartialState.__init__

    @functools.wraps(set_up)
    def set_up_with_local_index(self: Any, *args: Any, **kwargs: Any) -> None:
        is_new = not self._shared_state
        set_up(self, *args, **kwargs)
        if is_new and _is_on_xla(self):
            self.local_process_index = ranks.local_rank()

    yield Replace(module.PartialState, "__init__", set_up_with_local_index)


@patch("accelerate.accelerator")
def start_from_the_first_ranks_weights(module: ModuleType) -> Edits:
    """Elsewhere DDP sees to that. On xla, ranks that were seeded apart would train apart."""
    prepare = module.Accelerator.prepare_model

    @functools.wraps(prepare)
    def prepare_model(self: Any, *args: Any, **kwargs: Any) -> Any:
        model = prepare(self, *args, **kwargs)
        if not _is_on_xla(self) or self.num_processes == 1:
            return model
        if _arguments(prepare, self, *args, **kwargs).get("evaluation_mode"):
            return model
        if {(type(p), p.device.type) for p in model.parameters()} == {(torch.nn.Parameter, "xla")}:
            world = process_groups.group_of(range(self.num_processes))
            for tensor in (*model.parameters(), *model.buffers()):
                world.broadcast(tensor.detach(), 0).wait()
            steps.end_step("Accelerate prepared a model")
        return model

    yield Replace(module.Accelerator, "prepare_model", prepare_model)


@patch("accelerate.utils.operations")
def gather_without_a_sync(module: ModuleType) -> Edits:
    """The Trainer gathers a count of tokens in each step, which would end a program."""
    if (xm := getattr(module, "xm", None)) is not None:
        yield Replace(module, "xm", SimpleNamespace(**vars(xm) | {"mark_step": lambda: None}))


@patch("accelerate")
def exchange_objects(package: ModuleType) -> Edits:
    """`gather_object` refuses xla, and a lone process's broadcast would pickle its objects."""
    gather, broadcast = package.utils.gather_object, package.utils.broadcast_object_list

    def first_of(function: Any, *args: Any, **kwargs: Any) -> Any:
        return next(iter(_arguments(function, *args, **kwargs).values()))

    @functools.wraps(gather)
    def gather_object(*args: Any, **kwargs: Any) -> Any:
        if not _is_on_xla(state := package.PartialState()):
            return gather(*args, **kwargs)
        own = first_of(gather, *args, **kwargs)
        if state.num_processes == 1:
            return own
        steps.end_step("Accelerate gathered objects")
        payloads = process_groups.gather_bytes(range(state.num_processes), pickle.dumps(own))
        # The pickles come from this job's own ranks, as in torch.distributed's object collectives.
        return [item for payload in payloads for item in pickle.loads(payload)]

    @functools.wraps(broadcast)
    def broadcast_object_list(*args: Any, **kwargs: Any) -> Any:
        if _is_on_xla(state := package.PartialState()) and state.num_processes == 1:
            return first_of(broadcast, *args, **kwargs)
        return broadcast(*args, **kwargs)

    yield from guest.replace_everywhere(package, gather, gather_object)
    yield from guest.replace_everywhere(package, broadcast, broadcast_object_list)


@patch("accelerate.utils.operations")
def broadcast_tensors_in_place(module: ModuleType) -> Edits:
    """It would return copies on the CPU, and take nested tensors from rank 0 whoever sends."""

    def broadcast(tensors: Any, src: int = 0, *_args: object, **_kwargs: object) -> Any:
        if (count := module.PartialState().num_processes) == 1:
            return tensors

        def receive(tensor: torch.Tensor) -> torch.Tensor:
            process_groups.group_of(range(count)).broadcast(tensor.detach(), src).wait()
            return tensor

        return module.recursively_apply(receive, tensors, error_on_other_type=True)

    yield Replace(module, "_tpu_broadcast", broadcast)


@patch("accelerate.data_loader")
def keep_a_prepared_loader_a_data_loader(module: ModuleType) -> Edits:
    """The wrapper for xla has no `dataset` or `batch_size`, which even `save_state` reads."""
    if not hasattr(module, "xpl"):
        return
    wrapper = module.MpDeviceLoaderWrapper

    def of_the_loader(self: Any, name: str) -> Any:
        if name == "_loader" or name.startswith("__"):  # Copying asks before there is a loader.
            raise AttributeError(name)
        return getattr(self._loader, name)

    members = {"__getattr__": of_the_loader, "__module__": module.__name__}
    loader = type(wrapper.__name__, (wrapper, torch.utils.data.DataLoader), members)
    yield Replace(module, "MpDeviceLoaderWrapper", loader)


@patch("accelerate")
def skip_batches_of_any_loader(package: ModuleType) -> Edits:
    """On xla, `skip_first_batches` takes every loader for a prepared one."""
    skip = package.skip_first_batches

    @functools.wraps(skip)
    def skip_first_batches(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        state = package.PartialState()
        if not _is_on_xla(state) or hasattr(dataloader, "dataloader"):
            return skip(dataloader, *args, **kwargs)
        state.distributed_type = package.DistributedType.NO
        try:
            return skip(dataloader, *args, **kwargs)
        finally:
            state.distributed_type = package.DistributedType.XLA

    yield from guest.replace_everywhere(package, skip, skip_first_batches)
