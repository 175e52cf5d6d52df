from torch_xla.distributed.spmd import debugging as debugging
from torch_xla.distributed.spmd.xla_sharding import *  # noqa: F403
