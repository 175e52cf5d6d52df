"""A different vector for each rank."""

import torch

from torch_pjrt import ranks


def of(rank, count=6):
    return torch.arange(1.0, count + 1) + 10 * rank


def mine(count=6):
    return of(ranks.rank(), count).to("xla")


def everyone(count=6):
    return torch.stack([of(rank, count) for rank in range(ranks.world_size())])


def blank(*shape):
    return torch.zeros(shape).to("xla")
