"""`python -m torch_pjrt doctor`: describes the installation, and checks that it works."""

import contextlib
import importlib.util
import multiprocessing
import platform
import sys
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta
from importlib import metadata
from multiprocessing.queues import SimpleQueue

import torch
import torch.distributed as dist

from torch_pjrt import _C, device_module, metrics, plugin, ranks, settings
from torch_pjrt.debug.library_checks import TRAININGS, check_training
from torch_pjrt.distributed import launcher
from torch_pjrt.patches.registry import PATCHES
from torch_pjrt.plugins import discovery


def examine() -> bool:
    """Prints each section, even after one has failed, and says whether all passed."""
    sections: dict[str, Callable[[], Iterator[str]]] = {
        "versions": _versions,
        "settings": _settings,
        "plugins": _plugins,
        "devices": _devices,
        "computation": _computation,
        "transport": _transport,
        "libraries": _libraries,
        "patches": _patches,
    }
    failed = []
    for title, section in sections.items():
        print(title, flush=True)
        try:
            for line in section():
                print(f"  {line}", flush=True)
        except Exception as error:
            # A rank's error comes with its traceback.
            print(f"  FAILED: {(str(error).strip() or repr(error)).splitlines()[-1]}")
            failed.append(title)
    print(f"failed: {', '.join(failed)}" if failed else "all checks passed")
    return not failed


def _versions() -> Iterator[str]:
    yield f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    for name in ("torch-pjrt", "torch", "xla-cpu-pjrt"):
        found = [each.version for each in metadata.distributions(name=name)]
        yield f"{name} {found[0] if found else 'is not installed'}"
    if any(each.files for each in metadata.distributions(name="torch_xla")):
        yield "PyTorch/XLA is installed too, and owns the same import name: uninstall torch_xla"


def _settings() -> Iterator[str]:
    given = [f"{name}={value}" for name in settings.READERS if (value := settings.text(name))]
    yield from given or ["none are set"]
    settings.check_all()


def _plugins() -> Iterator[str]:
    """Only the chosen one is ever loaded."""
    for name, path in dict.fromkeys(discovery.libraries()):
        yield f"found {name}: {path}"
    yield f"GPUs: {discovery.gpu_count()}; TPU chips: {discovery.tpu_chip_count()}"
    yield f"chosen for PJRT_DEVICE={plugin.device_type()}: {plugin.description().library()}"


def _devices() -> Iterator[str]:
    for index in range(_C.device_count()):
        with device_module.device(index):
            device = _C.device_description()
        yield f"xla:{index} is a {device['kind']} device of platform {device['platform']}"
    yield f"PJRT API {device['api_version']}"
    yield f"compile options: {device['compile_options']}"
    yield f"cores: {ranks.cores_per_process()}; ranks to launch: {plugin.local_device_count()}"


def _computation() -> Iterator[str]:
    def step(device: str) -> torch.Tensor:
        weight = torch.linspace(-1, 1, 64).view(8, 8).to(device).requires_grad_()
        (weight @ weight).tanh().sum().backward()
        assert weight.grad is not None
        return weight.detach().sub_(weight.grad, alpha=0.1).cpu()

    torch.testing.assert_close(step("xla"), step("cpu"), rtol=1e-3, atol=1e-3)
    milliseconds = metrics.metrics()["ExecuteTime"].total / 1e6
    yield f"a training step gives the CPU's result, and ran in {milliseconds:.2f} ms"


def _transport() -> Iterator[str]:
    _C.device_description()  # If the plugin cannot load, that is said more plainly here.
    if plugin.device_type() != "CPU":
        yield from _collectives_of_threads()
        return
    reports: SimpleQueue[str] = multiprocessing.get_context("spawn").SimpleQueue()
    launcher.launch(_check_all_reduce, (reports,), processes=2)
    yield f"an all-reduce between ranks of this host is right, through {reports.get()}"
    yield f"Gloo, for other hosts, is {'available' if dist.is_gloo_available() else 'missing'}"


def _collectives_of_threads() -> Iterator[str]:
    """This process holds the devices by now, so others could not have them."""
    count = _C.device_count()
    launcher.launch(_check_all_reduce, (None,), count, start_method="thread")
    yield f"an all-reduce between {count} devices is right, through the plugin's own collectives"


def _check_all_reduce(local_rank: int, reports: "SimpleQueue[str] | None") -> None:
    with warnings.catch_warnings(action="ignore"):
        dist.init_process_group("xla", init_method="xla://", timeout=timedelta(seconds=60))
    total = torch.tensor([dist.get_rank() + 1]).to("xla")
    dist.all_reduce(total)
    if total.item() != (expected := sum(range(dist.get_world_size() + 1))):
        raise RuntimeError(f"all_reduce: expected {expected}, got {total.item()}")
    backend = dist.distributed_c10d._get_default_group()._get_backend(torch.device("xla"))
    assert isinstance(backend, _C.Backend)
    if local_rank == 0 and reports is not None:
        failure = backend.sharing_failure
        reports.put(f"Gloo, as memory cannot be shared: {failure}" if failure else "shared memory")
    dist.destroy_process_group()


def _libraries() -> Iterator[str]:
    _C.device_description()
    found = [name for name in TRAININGS if importlib.util.find_spec(name)]
    if not found:
        yield f"none of {', '.join(TRAININGS)} is installed"
    failed = []
    for name in found:
        try:
            outcome = check_training(name)
        except Exception as error:
            outcome = f"raises {type(error).__name__}: {error}"
            failed.append(name)
        yield f"{name} {metadata.version(name)} {outcome}"
    if failed:
        raise RuntimeError(f"could not train through {', '.join(failed)}")


def _patches() -> Iterator[str]:
    """A patch is applied when its target is imported, so this imports every target."""
    for target in dict.fromkeys(each.target for each in PATCHES):
        with contextlib.suppress(ImportError), warnings.catch_warnings(action="ignore"):
            importlib.import_module(target)
    tried = [each for each in PATCHES if each.is_tried]
    failed = [each for each in tried if each.failure]
    yield f"{len(tried) - len(failed)} are applied"
    for each in failed:
        yield f"{each.name} does not fit {each.target}: {each.failure}"
    lost = [each for each in PATCHES if not each.is_tried and _is_installed(each.target)]
    for each in lost:
        yield f"{each.name} did not find {each.target}"
    if failed or lost:
        raise RuntimeError(f"{len(failed) + len(lost)} did not apply")


def _is_installed(module: str) -> bool:
    return module.partition(".")[0] in sys.modules
