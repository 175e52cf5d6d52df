"""Products with int8 weights, by channel or by block. int4 weights come unpacked, as int8."""

import torch
from torch import nn
from torch.nn.functional import linear

from torch_xla import _ops


def _check_shapes(wanted: dict[str, tuple[torch.Tensor | None, tuple[int, ...]]]) -> None:
    for name, (tensor, shape) in wanted.items():
        if tensor is not None and tensor.shape != shape:
            raise AssertionError(
                f"quantized_matmul: expected {name} of shape {list(shape)}, "
                f"got {list(tensor.shape)}"
            )


def quantized_matmul(
    x: torch.Tensor,
    w: torch.Tensor,
    scaler: torch.Tensor,
    zero_point: torch.Tensor | None = None,
    block_size: int = -1,
    int4_weight: bool = False,
    quantize_activation: bool = False,
) -> torch.Tensor:
    """By channel `w` is (out, in). By block it is (blocks, block_size, out)."""
    if w.dtype != torch.int8:
        raise AssertionError(f"quantized_matmul: expected int8 weights, got {w.dtype}")
    if block_size != -1:
        if quantize_activation:
            raise AssertionError("quantized_matmul: activations are quantized by channel only")
        blocks, out = x.size(-1) // block_size, w.size(-1)
        _check_shapes(
            {
                "x": (x, (*x.shape[:-1], blocks * block_size)),
                "w": (w, (blocks, block_size, out)),
                "scale": (scaler, (blocks, out)),
                "zero_point": (zero_point, (blocks, out)),
            }
        )
        weights = w * scaler[:, None] - (0 if zero_point is None else zero_point[:, None])
        return x @ weights.flatten(0, 1).to(x.dtype)
    out = len(w)
    _check_shapes(
        {"w": (w, (out, x.size(-1))), "scale": (scaler, (out,)), "zero_point": (zero_point, (out,))}
    )
    if quantize_activation:
        step = (x.abs().amax(-1, keepdim=True) / 127).clamp(min=torch.finfo(x.dtype).tiny)
        rounded = (x / step).round().clamp(-128, 127)
        product = (linear(rounded.int(), w.int()) * step.float()).to(x.dtype)
        x = rounded * step
    else:
        product = linear(x, w.to(x.dtype))
    scaled = product * scaler
    return scaled if zero_point is None else scaled - x.sum(-1, keepdim=True) * zero_point


_ops.composite(
    "quantized_matmul(Tensor x, Tensor w, Tensor scale, Tensor? zero_point=None, int block_size=-1,"
    " bool int4_weight=False, bool quantize_activation=False) -> Tensor",
    quantized_matmul,
)


class XlaQuantizedLinear(nn.Module):
    weight: torch.Tensor
    weight_scaler: torch.Tensor
    zero_point: torch.Tensor | None

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        is_symmetric: bool = False,
        block_size: int = -1,
        int4_weight: bool = False,
        quantize_activation: bool = False,
    ) -> None:
        super().__init__()
        self.input_dim, self.output_dim, self.is_symmetric = input_dim, output_dim, is_symmetric
        self.block_size, self.int4_weight = block_size, int4_weight
        self.quantize_activation = quantize_activation
        blocks = () if block_size == -1 else (input_dim // block_size,)
        shape = (*blocks, block_size, output_dim) if blocks else (output_dim, input_dim)
        self.register_buffer("weight", torch.zeros(shape, dtype=torch.int8))
        self.register_buffer("weight_scaler", torch.zeros(*blocks, output_dim))
        self.register_buffer(
            "zero_point", None if is_symmetric else torch.zeros(*blocks, output_dim)
        )

    def load_quantized_weight(
        self,
        weight: torch.Tensor,
        weight_scaler: torch.Tensor,
        zero_point: torch.Tensor | None = None,
    ) -> None:
        scales = self.weight_scaler.shape
        _check_shapes(
            {
                "w": (weight, self.weight.shape),
                "scale": (weight_scaler, scales),
                "zero_point": (zero_point, scales),
            }
        )
        self.weight, self.weight_scaler, self.zero_point = weight, weight_scaler, zero_point

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        options = self.block_size, self.int4_weight, self.quantize_activation
        return quantized_matmul(x, self.weight, self.weight_scaler, self.zero_point, *options)
