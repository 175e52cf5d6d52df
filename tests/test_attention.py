"""Attention in half types, which on CUDA is cuDNN's, against the CPU in float32."""

import pytest
import torch
import torch.nn.functional as F
from support import counter, same

from torch_pjrt import plugin, settings

BATCH, HEADS, FEATURES = 3, 4, 32


def padding(queries, keys):
    """The last sample has no key at all."""
    return torch.arange(keys) < torch.tensor([keys, keys // 3, 0]).view(BATCH, 1, 1, 1)


def left_padding(queries, keys):
    """As Transformers makes it for a decoder. The first queries of a sample see no key."""
    starts = torch.tensor([0, 5, 40]).view(BATCH, 1, 1, 1)
    return torch.ones(queries, keys, dtype=torch.bool).tril() & (torch.arange(keys) >= starts)


def additive(low):
    return lambda *sizes: torch.where(left_padding(*sizes), 0, low)


def causal_with_a_low_first_key(queries, keys):
    mask = torch.full((queries, keys), -torch.inf).triu(1)
    return mask.index_fill(1, torch.tensor(0), torch.finfo(torch.float16).min)


def by_distance(queries, keys):
    distances = (torch.arange(queries)[:, None] - torch.arange(keys)).abs()
    return -distances / 2.0 ** torch.arange(1, HEADS + 1).view(1, HEADS, 1, 1)


def window(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool).tril(9).triu(-9)


@pytest.mark.parametrize(
    ("make_mask", "dtype", "queries", "keys", "key_heads"),
    [
        (None, torch.bfloat16, 128, 128, 4),
        (None, torch.float16, 77, 77, 2),
        (padding, torch.bfloat16, 70, 102, 4),
        (padding, torch.float16, 128, 128, 1),
        (left_padding, torch.bfloat16, 192, 192, 2),
        (additive(torch.finfo(torch.bfloat16).min), torch.bfloat16, 128, 128, 4),
        (additive(-1e9), torch.bfloat16, 96, 96, 4),
        (by_distance, torch.bfloat16, 128, 64, 4),
        (causal_with_a_low_first_key, torch.float16, 64, 64, 4),
        (window, torch.float16, 80, 80, 4),
    ],
)
def test_outputs_and_gradients(make_mask, dtype, queries, keys, key_heads):
    shapes = [(HEADS, queries), (key_heads, keys), (key_heads, keys), (HEADS, queries)]
    *operands, grad = (torch.randn(BATCH, *each, FEATURES).to(dtype) for each in shapes)
    mask = make_mask and make_mask(queries, keys)
    if make_mask and mask.is_floating_point():
        mask = mask.to(dtype)
        # The CPU's own gradients are not those of a row whose scores the mask has swamped.
        grad = grad * (mask.amax(-1, keepdim=True) > -1e6)

    def attend(device, dtype):
        def moved(x):
            return x.to(device, dtype if x.is_floating_point() else None)

        inputs = [moved(each).requires_grad_() for each in operands]
        given = {"attn_mask": moved(mask)} if make_mask else {"is_causal": True}
        out = F.scaled_dot_product_attention(*inputs, **given, enable_gqa=True)
        return [each.float() for each in (out, *torch.autograd.grad(out, inputs, moved(grad)))]

    for ours, expected in zip(attend("xla", dtype), attend("cpu", torch.float32), strict=True):
        same(ours, expected, rtol=0, atol=2 * torch.finfo(dtype).eps * expected.abs().max().item())
    has_cudnn = plugin.device_type() == "CUDA" and settings.cudnn_attention()
    assert (counter("CudnnAttentionAccepted"), counter("CudnnAttentionRefused")) == (has_cudnn, 0)
