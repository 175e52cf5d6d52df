"""Everything that importing the package does to torch. None of it loads the plugin."""

import atexit
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torch_pjrt import _C, device_module, patches, plugin, rollback, steps
from torch_pjrt.compile import decompositions
from torch_pjrt.distributed import process_groups

_UNUSED_PRIORITY = 37


def register_with_torch() -> None:
    _C.set_plugin_chooser(plugin.choose, plugin.expected_device_count, rollback.roll_back)
    _C.set_decompositions(decompositions.exists, decompositions.run)
    torch._register_device_module("xla", device_module)
    register_optimizer_step_pre_hook(rollback.before_optimizer_step)
    register_optimizer_step_post_hook(steps.after_optimizer_step)
    torch.serialization.register_package(_UNUSED_PRIORITY, _tag_storage, _restore_storage)
    process_groups.register()
    patches.apply()
    atexit.register(steps.at_exit)


def _tag_storage(storage: Any) -> str | None:
    return str(storage.device) if storage.device.type == "xla" else None


def _restore_storage(storage: Any, location: str) -> torch.UntypedStorage | None:
    """Serves torch.load(map_location="xla")."""
    if location.partition(":")[0] != "xla":
        return None
    on_host = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    return on_host.to(location).untyped_storage()
