"""The import names of PyTorch/XLA 2.9, over torch_pjrt."""

from torch_xla import (
    _XLAC,
    _ops,
    _unbuilt,
    amp,
    backends,
    core,
    debug,
    distributed,
    experimental,
    runtime,
    utils,
)
from torch_xla._devices import device, device_count, devices, manual_seed, real_devices
from torch_xla._launching import launch
from torch_xla._steps import compile, step, sync
from torch_xla.stablehlo import save_as_stablehlo, save_torch_model_as_stablehlo

# Libraries choose their code paths by this, so it is the version of the interface.
__version__ = "2.9.0"
__all__ = [
    "_XLAC",
    "amp",
    "backends",
    "compile",
    "core",
    "debug",
    "device",
    "device_count",
    "devices",
    "distributed",
    "experimental",
    "launch",
    "manual_seed",
    "real_devices",
    "runtime",
    "save_as_stablehlo",
    "save_torch_model_as_stablehlo",
    "step",
    "sync",
    "utils",
]

_ops.define()
_unbuilt.install()
# Last, since a plugin's package imports this one.
experimental.plugins.use_dynamic_plugins()
