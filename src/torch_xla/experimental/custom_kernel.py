"""Not built: each name raises when it is used."""

from torch_xla import _unbuilt

flash_attention = _unbuilt.function(
    "flash_attention", "it is a TPU kernel; use torch.nn.functional.scaled_dot_product_attention"
)
