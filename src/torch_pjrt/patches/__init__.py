"""Every change made to PyTorch itself, and to the libraries over it, where they offer no hook.

None changes what works on another device. tests/patches shows that each is still needed.
"""

from torch_pjrt.patches import (  # noqa: F401 - Importing a module declares its patches.
    accelerate,
    control_flow,
    distributed,
    dynamo,
    fsdp,
    guest,
    lightning,
    optimizers,
    other_libraries,
    serialization,
    sparse,
    storages,
    tensors,
    torch_accelerator,
    torchscript,
    training,
    transformers,
)
from torch_pjrt.patches.registry import apply_all as apply

__all__ = ["apply"]
