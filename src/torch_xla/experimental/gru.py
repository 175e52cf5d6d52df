"""The stock GRU is one loop on the device already."""

from torch.nn import GRU as GRU
