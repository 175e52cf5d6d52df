"""The home that these names had until 2.5."""

from torch_xla._launching import spawn
from torch_xla.core.xla_model import broadcast_master_param
from torch_xla.core.xla_model import xla_rendezvous as rendezvous
from torch_xla.runtime import *  # noqa: F403

__all__ = ["broadcast_master_param", "rendezvous", "spawn"]
