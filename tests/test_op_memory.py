"""No op needs far more memory than on the CPU, however large its windows, masks or tables."""

import pytest
import torch
import torch.nn.functional as F
from support import same
from torch.utils._pytree import tree_leaves

import torch_pjrt

MIB = 2**20


def attention(new, dtype=torch.float32, mask=(2, 1, 1, 2048)):
    x = new(2, 4, 2048, 8).to(dtype)
    return F.scaled_dot_product_attention(x, x, x, new(*mask).detach().to(dtype))


#: Each takes a function that makes a tensor of the given sizes. Done naively, each takes 100 MiB.
CALLS = {
    "long filter": lambda new: F.conv1d(new(1, 2, 40_000), new(2, 2, 1001), padding=500),
    "wide filter": lambda new: F.conv2d(new(1, 2, 200, 200), new(2, 2, 31, 31), padding=15),
    "transposed": lambda new: F.conv_transpose1d(new(1, 2, 1000), new(2, 2, 1024), stride=64),
    "depthwise": lambda new: F.conv2d(new(1, 4, 128, 128), new(4, 1, 31, 31), None, 1, 15, 1, 4),
    "float64 filter": lambda new: F.conv1d(new(1, 1, 40_000).double(), new(1, 1, 501).double()),
    "max pool": lambda new: F.max_pool2d(new(1, 2, 200, 200), 31, 1, 15),
    "max pool 3d": lambda new: F.max_pool3d(new(1, 2, 32, 32, 32), 9, 1, 4),
    "avg pool": lambda new: F.avg_pool2d(new(1, 2, 200, 200), 31, 1, 15),
    "avg pool 1d": lambda new: F.avg_pool1d(new(1, 2, 40_000), 501, 1),
    "adaptive": lambda new: F.adaptive_avg_pool2d(new(1, 2, 500, 500), (7, 9)),
    "antialiased": lambda new: F.interpolate(
        new(1, 2, 500, 500), (9, 9), mode="bicubic", antialias=True
    ),
    "padding mask": attention,
    "query mask": lambda new: attention(new, mask=(2, 1, 2048, 1)),
    "bfloat16 attention": lambda new: attention(new, torch.bfloat16),
    "float64 attention": lambda new: attention(new, torch.float64),
    "float64 causal attention": lambda new: F.scaled_dot_product_attention(
        *(new(1, heads, 2001, 8).double() for heads in (6, 2, 2)), is_causal=True, enable_gqa=True
    ),
    "cdist": lambda new: torch.cdist(new(500, 200), new(400, 200), 1),
    "pdist": lambda new: F.pdist(new(500, 200)),
    "cumsum": lambda new: new(20_000).cumsum(0),
    "cummax": lambda new: new(20_000).cummax(0).values,
    "logcumsumexp": lambda new: new(20_000).logcumsumexp(0),
    "searchsorted": lambda new: new(1) + torch.searchsorted(new(20_000).sort()[0], new(20_000)),
    "isin": lambda new: new(1) + torch.isin(new(20_000), new(20_000)),
    "embedding": lambda new: F.embedding((new(9000).abs() * 999).long(), new(9000, 4)),
    "long product": lambda new: new(3, 500_000).double() @ new(500_000, 3).double(),
}


def with_gradients(call, device):
    leaves = []
    torch.manual_seed(0)

    def new(*sizes):
        leaves.append(torch.randn(sizes).to(device).requires_grad_())
        return leaves[-1]

    result = call(new)
    return result, torch.autograd.grad(result.sum(), leaves, allow_unused=True)


@pytest.mark.parametrize("name", CALLS)
def test_an_op_takes_little_memory_beyond_its_tensors(name):
    torch.xla.reset_peak_memory_stats()
    before = torch.xla.memory_allocated()
    ours = with_gradients(CALLS[name], "xla")
    torch_pjrt.sync(wait=True)
    grown = torch.xla.max_memory_allocated() - before
    tolerance = 0.05 if "bfloat16" in name else 1e-4
    for got, wanted in zip(
        *map(tree_leaves, (ours, with_gradients(CALLS[name], "cpu"))), strict=True
    ):
        scale = 0 if wanted is None else wanted.abs().max().item()
        same(got, wanted, rtol=0, atol=tolerance * scale)
    assert grown < 96 * MIB
