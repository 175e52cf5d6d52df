"""The name that `_internal.tpu` had until 2.5."""

from torch_xla._internal.tpu import *  # noqa: F403
