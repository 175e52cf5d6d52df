"""The private functions that programs call on PyTorch/XLA's extension module."""

import torch

from torch_pjrt import _C


def _unsafe_buffer_pointer(tensor: torch.Tensor) -> int:
    """The address of the device buffer that holds the tensor's storage, once it is computed."""
    return _C.buffer_address(tensor)
