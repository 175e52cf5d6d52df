"""What the tests of SPMD share. Each runs in a fresh process with four devices."""

import functools

import torch
from support.fresh import in_fresh_process

import torch_pjrt
import torch_xla
import torch_xla.distributed.spmd as xs

FOUR = {"CPU_NUM_DEVICES": "4", "XLA_USE_SPMD": "1"}
on_four_devices = in_fresh_process(**FOUR)
spec_of = torch_xla._XLAC._get_xla_sharding_spec


@functools.cache
def grid():
    return xs.Mesh(range(4), (2, 2), ("data", "model"))


@functools.cache
def line():
    return xs.get_1d_mesh("fsdp")


def marked(tensor, mesh, *spec):
    on_device = tensor.detach().to("xla").requires_grad_(tensor.requires_grad)
    xs.mark_sharding(on_device, mesh, spec)
    return on_device


def shard_shape(tensor):
    (shape,) = {tuple(shard.data.shape) for shard in xs.XLAShardedTensor(tensor).local_shards}
    return shape


def gathers(work):
    """What `work` returns, and the sentences about the arrays that its programs gather."""
    torch_pjrt.sync()
    with torch_pjrt.explain(quiet=True) as explanation:
        result = work()
        torch_pjrt.sync()
    return result, [each.message for each in explanation.findings if each.kind == "gathered"]


def counting(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape)
