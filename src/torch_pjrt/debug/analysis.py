"""What a step would take on a GPU, found by compiling it for one that is not there."""

import dataclasses
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from torch_pjrt import _C, device_module, rollback, settings, steps
from torch_pjrt.debug.kernels import Kernel, kernels_in
from torch_pjrt.plugins import descriptions, discovery
from torch_pjrt.plugins.gpus import GPUS
from torch_pjrt.spmd import mode

_CUDA = descriptions.BUILT_IN["CUDA"]


@dataclasses.dataclass(frozen=True)
class Analysis:
    """Sizes are in bytes, on one GPU."""

    target: str
    #: The arrays that the step reads, and the most that it needs beside them at one time.
    peak_memory: int
    #: The part of the peak that is neither read by the step nor left by it.
    scratch_memory: int
    device_memory: int
    kernels: list[Kernel] = dataclasses.field(repr=False)
    #: As XLA has optimized it: one module for each stage.
    hlo: str = dataclasses.field(repr=False)

    @property
    def fits(self) -> bool:
        return self.peak_memory <= self.device_memory

    @property
    def traffic(self) -> int:
        """An upper estimate of the bytes that the kernels read and write."""
        return sum(kernel.bytes * kernel.launches for kernel in self.kernels)

    def __str__(self) -> str:
        launches = sum(kernel.launches for kernel in self.kernels)
        return (
            f"On an {self.target.upper()} the step {'fits' if self.fits else 'does not fit'}: it "
            f"peaks at {self.peak_memory >> 20:,} MiB of {self.device_memory >> 20:,}, of which "
            f"{self.scratch_memory >> 20:,} are scratch. It launches {launches:,} kernels, which "
            f"move up to {self.traffic >> 20:,} MiB."
        )


class AbsentGpus:
    """XLA's compiler for a host of GPUs."""

    def __init__(self, target: str, count: int = 1) -> None:
        if target.lower() not in GPUS:
            raise ValueError(f"analyze: expected a target among {list(GPUS)}, got {target!r}")
        if (library := discovery.library("CUDA")) is None:
            raise RuntimeError("analyze needs XLA's CUDA compiler: install the [analyze] extra")
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
        self.gpu = GPUS[target.lower()]
        self._topology = _C.Topology(library, self.gpu.topology(count))

    def compile(self, stablehlo: str, partitions: int = 1) -> tuple[int, str]:
        """The bytes of scratch memory, and the optimized HLO."""
        with tempfile.TemporaryDirectory() as folder:
            dump: dict[str, settings.Option] = {"xla_dump_to": folder, "xla_dump_hlo_as_text": True}
            scratch = self._topology.compile(
                stablehlo, {**_CUDA.compile_options, **dump}, partitions
            )
            optimized = max(Path(folder).glob("*after_optimizations.txt"), key=os.path.getsize)
            return scratch, optimized.read_text()


def _record(step: Callable[[], object]) -> _C.WithdrawnStep:
    steps.sync(wait=True)
    random_state = torch.xla.get_rng_state()  # type: ignore[attr-defined]
    _C.set_analyzing(True)
    try:
        with rollback.of_every_step(), steps.region(must_stay_whole=True):
            _kept = step()  # What is dropped would not be computed.
    finally:
        _C.set_analyzing(False)
        torch.xla.set_rng_state(random_state)  # type: ignore[attr-defined]
        withdrawn = _C.WithdrawnStep(settings.stage_ops() or _CUDA.stage_ops)
    return withdrawn


def analyze(
    step: Callable[..., object], *args: Any, target: str = "h100", **kwargs: Any
) -> Analysis:
    """Records `step(*args, **kwargs)` and compiles it for a GPU, without running it.

    Weights, optimizers and the generator are left as they were. The step may not read a tensor.
    Under SPMD it is compiled for as many GPUs as this process has devices.
    """
    compiler = AbsentGpus(target, device_module.device_count() if mode.is_on() else 1)
    recorded = _record(lambda: step(*args, **kwargs))
    if not recorded.texts:
        raise ValueError("analyze: the step left no result on the xla device: return or keep one")
    compiled = {
        text: compiler.compile(text, recorded.partitions) for text in dict.fromkeys(recorded.texts)
    }
    scratches, modules = zip(*(compiled[text] for text in recorded.texts), strict=True)
    needed, scratch = recorded.memory_need(scratches)
    return Analysis(
        target=target.lower(),
        peak_memory=recorded.argument_bytes + needed,
        scratch_memory=scratch,
        device_memory=compiler.gpu.memory,
        kernels=[kernel for module in modules for kernel in kernels_in(module)],
        hlo="\n".join(modules),
    )
