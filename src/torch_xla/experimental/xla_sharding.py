"""The name that `distributed.spmd` had once."""

from torch_xla.distributed.spmd.xla_sharding import *  # noqa: F403
