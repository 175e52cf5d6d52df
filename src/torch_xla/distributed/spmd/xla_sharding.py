"""All of SPMD's names, under the module that PyTorch/XLA defines them in."""

from torch_xla.distributed.spmd._marks import *  # noqa: F403
from torch_xla.distributed.spmd._mesh import *  # noqa: F403
from torch_xla.distributed.spmd._modules import *  # noqa: F403
from torch_xla.distributed.spmd.api import *  # noqa: F403
from torch_xla.distributed.spmd.xla_sharded_tensor import *  # noqa: F403
