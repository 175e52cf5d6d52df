"""The entry point that `import torch` calls.

It stands apart from torch_pjrt, which imports torch first, and so may be half imported by then.
"""

import importlib
import warnings


def load() -> None:
    try:
        importlib.import_module("torch_pjrt")
    except Exception as error:
        # A program that never asks for the device must still be able to import torch.
        warnings.warn(f"the xla device is unavailable: {error}", stacklevel=2)
