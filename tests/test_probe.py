"""Recording an op does none of its work, and still has the CPU's strides and errors."""

import re

import pytest
import torch
import torch.nn.functional as F
from support import resident_growth, same
from support.fresh import in_fresh_process
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves

MIB = 2**20


def last(x):
    return x.contiguous(memory_format={4: torch.channels_last, 5: torch.channels_last_3d}[x.dim()])


#: Each takes a function that makes a tensor of the given sizes, and a batch size.
CALLS = {
    "add": lambda new, n: new(n, 70, 600).mT + new(600, 1),
    "column": lambda new, n: new(n * 500, 1000)[:, 3] * 2,
    "matmul": lambda new, n: new(n, 300, 200) @ new(400, 200).T,
    "sum": lambda new, n: last(new(n, 30, 50, 60)).sum(2, keepdim=True),
    "cat": lambda new, n: torch.cat([last(new(n, c, 50, 60)) for c in (20, 31, 20)], 1),
    "ragged cat": lambda new, n: torch.cat([new(length, 13, n * 5) for length in range(1, 61)]),
    "pad": lambda new, n: F.pad(last(new(n, 30, 50, 60)), (1, 2, -3, 4)),
    "reflect": lambda new, n: F.pad(last(new(n, 30, 50, 60)), (1, 2, 3, 4), "reflect"),
    "topk": lambda new, n: new(n, 300, 200).topk(17, 1),
    "conv1d": lambda new, n: F.conv1d(new(n, 3000, 16).mT, new(8, 16, 5), stride=2),
    "conv2d": lambda new, n: F.conv2d(last(new(n, 16, 60, 70)), new(8, 4, 3, 3), groups=4),
    "conv3d": lambda new, n: F.conv3d(last(new(n, 8, 20, 20, 20)), new(8, 8, 3, 3, 3), new(8)),
    "transposed": lambda new, n: F.conv_transpose2d(new(n, 16, 60, 70), last(new(16, 8, 3, 3))),
    "max pool": lambda new, n: F.max_pool2d(last(new(n, 16, 90, 70)), 11, 3, ceil_mode=True),
    "avg pool": lambda new, n: F.avg_pool3d(last(new(n, 8, 20, 30, 20)), 2),
    "adaptive": lambda new, n: F.adaptive_max_pool2d(last(new(n, 16, 90, 70)), (3, 4)),
    "upsample": lambda new, n: F.interpolate(last(new(n, 16, 60, 70)), None, 1.5, "bilinear"),
    "group norm": lambda new, n: F.group_norm(new(n, 24, 60, 70), 4, new(24), new(24)),
    "layer norm": lambda new, n: F.layer_norm(new(n, 300, 200), (300, 200)),
    "fft": lambda new, n: torch.fft.rfft(new(n, 300, 200), dim=1),
    "attention": lambda new, n: F.scaled_dot_product_attention(
        new(n, 6, 500, 32), new(n, 2, 300, 32), new(n, 2, 300, 32), enable_gqa=True
    ),
}


def with_gradients(call, device, batch):
    leaves = []

    def new(*sizes):
        leaves.append(torch.empty(sizes, device=device, requires_grad=True))
        return leaves[-1]

    results = tree_leaves(call(new, batch))
    return *results, *torch.autograd.grad(results[0], leaves, torch.empty_like(results[0]))


@pytest.mark.parametrize("name", CALLS)
def test_a_large_call_has_the_cpus_strides(name):
    ours, cpus = (
        [(x.dtype, x.shape, x.stride()) for x in with_gradients(CALLS[name], device, 4)]
        for device in ("xla", "cpu")
    )
    assert ours == cpus


@in_fresh_process()
def test_recording_takes_no_memory_to_speak_of():
    for name, call in CALLS.items():
        with_gradients(call, "xla", 4)  # Meta kernels import much.
        assert resident_growth(lambda c=call: with_gradients(c, "xla", 2000)) < 16 * MIB, name


@pytest.mark.parametrize(
    "call",
    [
        lambda new: new(9000, 9001) @ new(9000, 9000),
        lambda new: new(9000, 9001) + new(9000),
        lambda new: new(9000, 9001).topk(9002),
        lambda new: new(9000, 9001) - new(9001, dtype=torch.bool),
        lambda new: new(9000, 9001, dtype=torch.int32).softmax(0),
        lambda new: torch.cat([new(9000, 9001), new(9000, 9000)]),
        lambda new: F.avg_pool2d(new(8, 3000, 3000, dtype=torch.int8), 2),
        lambda new: F.conv2d(new(1, 8, 3000, 3000), new(4, 7, 3, 3)),
        lambda new: F.conv2d(new(1, 8, 3000, 3000), new(4, 8, 3, 3, dtype=torch.float64)),
        lambda new: (x := new(90_000_000))[1:].add_(x[:-1]),
        lambda new: new(90_000_000, dtype=torch.int8).fill_(300),
    ],
)
def test_a_large_call_has_the_cpus_error(call):
    with pytest.raises(RuntimeError) as cpus:
        call(torch.empty)
    with pytest.raises(cpus.type, match=re.escape(str(cpus.value))):
        call(lambda *sizes, **options: torch.empty(sizes, device="xla", **options))


def test_a_scalar_beyond_the_dtype_is_not_probed_on_every_call():
    x = torch.ones(3, dtype=torch.float16).to("xla")
    x * 1e6
    with profile(activities=[ProfilerActivity.CPU]) as profiled:
        for step in range(20):
            x * (1e6 + step)
    assert sum(event.name == "aten::mul" for event in profiled.events()) == 20


def test_adam_takes_an_expanded_gradient():
    parameter = torch.nn.Parameter(torch.ones(2000, 2000, device="xla"))
    (parameter.grad,) = torch.autograd.grad(parameter.sum(), parameter)
    torch.optim.Adam([parameter], 0.5).step()
    same(parameter[7], torch.full((2000,), 0.5))
