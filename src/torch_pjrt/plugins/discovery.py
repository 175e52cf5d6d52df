"""Which plugins are installed, and which hardware is present. Nothing is imported or loaded."""

import contextlib
import importlib.util
import itertools
import os
import re
import subprocess
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

_PACKAGES = ("jax_plugins", "xla_plugins")
_DEVICE_FILES = Path("/dev")
_WSL_SMI = Path("/usr/lib/wsl/lib/nvidia-smi")
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
# Google's network and disk controllers have the same vendor.
_TPU_CHIPS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def libraries() -> Iterator[tuple[str, Path]]:
    """Each plugin's name and file, the preferred first. It may give one twice."""
    for folder in itertools.chain(_package_folders(), _entry_point_folders()):
        files = [path for path in sorted(folder.glob("*.so")) if ".cpython-" not in path.name]
        likely = [path for path in files if re.search("pjrt|plugin", path.name)]
        if files:
            yield _name_of(folder), (likely or files)[0]
    for folder in _folders_of("libtpu"):
        if (path := folder / "libtpu.so").is_file():
            yield "TPU", path


def library(name: str) -> str | None:
    return next((str(path) for found, path in libraries() if found == name), None)


def _name_of(folder: Path) -> str:
    """CUDA for xla_cuda13 and for xla_cuda12_pjrt."""
    return re.sub(r"^(xla|jax)_|\d*(_pjrt|_plugin)?$", "", folder.name).upper()


def _folders_of(package: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    return [Path(folder) for folder in spec.submodule_search_locations or []] if spec else []


def _package_folders() -> Iterator[Path]:
    for parent in itertools.chain.from_iterable(map(_folders_of, _PACKAGES)):
        yield from sorted(parent.glob("*/"), reverse=True)  # The later CUDA first.


def _entry_point_folders() -> Iterator[Path]:
    """For the plugins that live in a package of their own."""
    for group in _PACKAGES:
        for entry in metadata.entry_points(group=group):
            top, *inner = entry.module.split(".")
            if top not in _PACKAGES:
                yield from (folder.joinpath(*inner) for folder in _folders_of(top))


def gpus_present() -> int:
    if (_DEVICE_FILES / "dxg").exists() and _WSL_SMI.exists():  # WSL has no file for each.
        listed = subprocess.run([_WSL_SMI, "-L"], capture_output=True, text=True, timeout=30)
        return len(re.findall(r"^GPU \d", listed.stdout, re.MULTILINE))
    return len(list(_DEVICE_FILES.glob("nvidia[0-9]*")))


def gpu_count() -> int:
    present = gpus_present()
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    # CUDA stops reading the list at its first bad entry.
    valid = re.compile(r"\s*(\d+|(GPU|MIG)-\S+)\s*").fullmatch
    named = list(itertools.takewhile(valid, visible.split(",")))
    return len(named) if present and "MIG" in visible else min(len(named), present)


def tpu_chip_count() -> int:
    return len(tpu_chips())


def tpu_chips() -> list[str]:
    """Their PCI device ids."""
    chips = []
    for device in _PCI_DEVICES.glob("*"):
        with contextlib.suppress(OSError):
            if (device / "vendor").read_text().strip() == _GOOGLE:
                chips.append((device / "device").read_text().strip())
    return [chip for chip in chips if chip in _TPU_CHIPS]
