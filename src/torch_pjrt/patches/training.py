"""Seeds and activation checkpoints."""

from types import ModuleType
from typing import Any

import torch

from torch_pjrt import _C, device_module
from torch_pjrt.loops import bodies
from torch_pjrt.patches.registry import Edits, Replace, patch


@patch("torch.random")
def seed_the_device(module: ModuleType) -> Edits:
    """`torch.manual_seed` seeds a fixed list of devices."""
    seed_others = module._seed_custom_device

    def seed_custom_device(seed: int) -> None:
        device_module.manual_seed_all(seed)
        seed_others(seed)

    yield Replace(module, "_seed_custom_device", seed_custom_device)


@patch("torch.utils.checkpoint")
def fence_recomputation(checkpoint: ModuleType) -> Edits:
    """Else XLA merges the recomputation with the first run, and keeps all that made."""

    def fence(arguments: Any) -> Any:
        if bodies.is_capturing.get():  # A fence is a write, and a loop keeps nothing anyway.
            return arguments
        leaves = torch.utils._pytree.tree_leaves(arguments)
        if tensors := [x for x in leaves if type(x) is torch.Tensor and x.device.type == "xla"]:
            _C.fence([x for x in tensors if torch._C._has_storage(x)])
        return arguments

    detach, start_frame = checkpoint.detach_variable, checkpoint._CheckpointFrame.__init__

    def start_fenced_frame(frame: Any, recompute: Any, *args: Any, **kwargs: Any) -> None:
        start_frame(frame, lambda *inputs: recompute(*fence(inputs)), *args, **kwargs)

    yield Replace(checkpoint, "detach_variable", lambda inputs: detach(fence(inputs)))
    yield Replace(checkpoint._CheckpointFrame, "__init__", start_fenced_frame)
