import functools

from torch import nn
from torch.utils.checkpoint import checkpoint


def checkpoint_module(module: nn.Module) -> nn.Module:
    """Makes the module recompute its activations in the backward pass, and returns it."""
    module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)
    return module
