"""Runs exported folders with JAX, without PyTorch or this package.

Each has its arguments in arguments.npz, and gets its results in results.npz.
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from jax.extend.backend import get_backend
from jaxlib.mlir.dialects import stablehlo

jax.config.update("jax_enable_x64", True)


def operands_of(folder):
    arguments = list(np.load(folder / "arguments.npz").values())
    if not (folder / "functions/forward.meta").exists():
        return arguments
    load = {
        "input_arg": lambda place: arguments[place["position"]],
        "parameter": lambda place: np.load(folder / "data" / place["name"]),
        "constant": lambda place: np.load(folder / "constants" / str(place["position"])),
    }
    places = json.loads((folder / "functions/forward.meta").read_text())["input_locations"]
    return [load[place["type_"]](place) for place in places]


for folder in map(Path, sys.argv[1:]):
    portable = (folder / "functions/forward.bytecode").read_bytes()
    if portable.startswith(b"module"):  # Serializing fails on any op that is not StableHLO's.
        version = stablehlo.get_current_version()
        portable = stablehlo.serialize_portable_artifact_str(portable.decode(), version)
    backend = get_backend("cpu")
    program = backend.compile_and_load(
        portable, backend.devices()[:1], jax.extend.backend.get_compile_options(1, 1)
    )
    results = program.execute([jax.device_put(each) for each in operands_of(folder)])
    np.savez(folder / "results.npz", *map(np.asarray, results))
assert "torch" not in sys.modules
