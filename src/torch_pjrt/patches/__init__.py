"""Every change made to PyTorch itself, and to the libraries over it, where they offer no hook.

None changes what works on another device. tests/test_patches.py tells when PyTorch has closed a
gap itself.
"""

from torch_pjrt.patches import (
    distributed,
    dynamo,
    fsdp,
    hugging_face,
    lightning,
    optimizers,
    registry,
    tensors,
)


def apply() -> None:
    for area in (tensors, optimizers, distributed, fsdp, dynamo, hugging_face, lightning):
        area.apply()
    registry.apply_all()
