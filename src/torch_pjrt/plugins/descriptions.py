"""All that differs from one plugin to another."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping

import torch

from torch_pjrt import settings
from torch_pjrt.plugins import discovery, tpu
from torch_pjrt.ranks import Place

ClientOptions = Mapping[str, settings.Option | list[int]]

_XLA_OPTIONS: dict[str, settings.Option] = {
    # Else a conversion to bfloat16 and back may be skipped.
    "xla_allow_excess_precision": False,
}
_CPU_OPTIONS = _XLA_OPTIONS | {
    # XNNPACK caches weights by address, so it would miss every update in place.
    "xla_cpu_use_xnnpack": False,
    # Else minimum and maximum drop NaN.
    "xla_cpu_enable_fast_min_max": False,
    "xla_cpu_prefer_vector_width": 512,
}
_GPU_OPTIONS = _XLA_OPTIONS | {
    # Else compiling is a collective, and a rank that compiles alone waits for a day.
    "xla_gpu_shard_autotuning": False,
    "xla_gpu_enable_fast_min_max": False,
    # Else a weight is copied before its update, if the backward pass reads it.
    "xla_gpu_copy_insertion_use_region_analysis": True,
    # Timing Triton's candidates takes most of a compilation, and steps are no quicker for it.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_experimental_enable_fusion_autotuner": False,
}
# There a launch costs more, and XLA has more to gain from seeing all.
_ACCELERATOR_STAGE_OPS = 2048


@dataclasses.dataclass(frozen=True)
class Description:
    #: The plugin's file. It raises if there is none.
    library: Callable[[], str]
    #: This host's devices, counted without loading the plugin, or None if they cannot be.
    count_devices: Callable[[], int | None] = lambda: None
    #: Called just before the plugin is loaded.
    client_options: Callable[[Place], ClientOptions] = lambda _: {}
    #: Variables that are set while it starts.
    environment: Callable[[Place], Mapping[str, str]] = lambda _: {}
    #: Whether a job's processes form one client, and need the job's store to find each other.
    joins_processes: bool = False
    #: XLA's debug options. Those that the plugin does not know are left out.
    compile_options: Mapping[str, settings.Option] = dataclasses.field(
        default_factory=lambda: _CPU_OPTIONS | _GPU_OPTIONS
    )
    #: More of them, for while `torch.use_deterministic_algorithms` is on.
    deterministic_options: Mapping[str, settings.Option] = dataclasses.field(default_factory=dict)
    #: About the most ops that are compiled together.
    stage_ops: int = 96
    missing_dtypes: tuple[torch.dtype, ...] = ()
    #: Added to the error if the plugin does not start.
    advice: Callable[[], str] = lambda: ""


def _installed(name: str, remedy: str) -> str:
    if (path := settings.library_path() or discovery.library(name)) is None:
        raise RuntimeError(f"the PJRT plugin for {name} is missing: {remedy}")
    return path


def generic(name: str, remedy: str) -> Description:
    """For a plugin of which nothing is known but its file."""
    return Description(functools.partial(_installed, name, remedy))


#: What a launch of threads has asked for, in place of CPU_NUM_DEVICES.
requested_cpu_devices: int | None = None


def _cpu_devices() -> int:
    return max(requested_cpu_devices or 1, settings.cpu_devices() or 1)


def _with_xla_flags(**flags: str) -> dict[str, str]:
    given = settings.xla_flags() or ""
    missing = [f"--{name}={value}" for name, value in flags.items() if name not in given]
    # A value that does not start with a dash names a file of flags.
    if not missing or (given and not given.startswith("-")):
        return {}
    return {"XLA_FLAGS": " ".join([given, *missing]).strip()}


def _cpu_environment(place: Place) -> dict[str, str]:
    # An unknown flag ends the process, so another build of the plugin is given none.
    if not place.is_alone or _cpu_devices() == 1 or settings.library_path():
        return {}
    # Else a collective that takes 40 seconds ends the process.
    return _with_xla_flags(xla_cpu_collective_call_terminate_timeout_seconds="-1")


def _cuda_options(place: Place) -> ClientOptions:
    # By default the plugin takes three quarters of every GPU that it sees at once, and never more.
    grows = not settings.client_options().get("preallocate")
    options: ClientOptions = {"preallocate": False, "memory_fraction": 1.0} if grows else {}
    if place.is_alone:
        return options
    gpus = discovery.gpu_count()
    was_given_one = gpus == 1 and "CUDA_VISIBLE_DEVICES" in os.environ
    # A launcher may give each rank its own. One of ours, or torchrun, gives all the same list.
    if was_given_one and place.local_count > 1 and discovery.gpus_present() == 1:
        was_given_one = False
    if 0 < gpus <= place.local_index and not was_given_one:
        raise RuntimeError(
            f"local rank {place.local_index} needs a GPU of its own, but this host has {gpus}"
        )
    return {
        **options,
        "node_id": place.index,
        "num_nodes": place.count,
        "visible_devices": [0 if was_given_one else place.local_index],
    }


def _cuda_environment(place: Place) -> dict[str, str]:
    return _with_xla_flags(
        # Else a subgroup's first collective would wait for the ranks that are not in it.
        xla_gpu_enable_nccl_comm_splitting="false",
        # Else a float32 quotient may be two bits off, and 4223 / 41 is not 103.
        xla_backend_extra_options="-nvptx-prec-divf32=2",
    )


def _cuda_advice() -> str:
    if discovery.gpu_count() == 0:
        return "No NVIDIA GPU is visible on this host. Set PJRT_DEVICE=CPU to run on the CPU."
    return "Check that `nvidia-smi` works, and that the driver is new enough for the plugin's CUDA."


def _tpu_library() -> str:
    return settings.tpu_library_path() or _installed("TPU", "install the [tpu] extra, or libtpu")


def _tpu_advice() -> str:
    if discovery.tpu_chip_count() == 0:
        return "This host has no TPU chip. Set PJRT_DEVICE=CPU to run on the CPU."
    return "Only one process at a time can use a TPU chip."


BUILT_IN = {
    "CPU": Description(
        functools.partial(_installed, "CPU", "run `pip install xla-cpu-pjrt`"),
        _cpu_devices,
        lambda place: {"cpu_device_count": _cpu_devices() if place.is_alone else 1},
        _cpu_environment,
        compile_options=_CPU_OPTIONS,
    ),
    "CUDA": Description(
        functools.partial(_installed, "CUDA", "install the [cuda] extra, or jax-cuda13-pjrt"),
        discovery.gpu_count,
        _cuda_options,
        _cuda_environment,
        joins_processes=True,
        compile_options=_GPU_OPTIONS,
        deterministic_options={"xla_gpu_deterministic_ops": True},
        stage_ops=_ACCELERATOR_STAGE_OPS,
        advice=_cuda_advice,
    ),
    "TPU": Description(
        _tpu_library,
        discovery.tpu_chip_count,
        environment=tpu.environment,
        joins_processes=True,
        compile_options=_XLA_OPTIONS,
        stage_ops=_ACCELERATOR_STAGE_OPS,
        missing_dtypes=(torch.complex128,),
        advice=_tpu_advice,
    ),
    "LIBRARY": generic("LIBRARY", "PJRT_DEVICE=LIBRARY needs its file in PJRT_LIBRARY_PATH"),
}
