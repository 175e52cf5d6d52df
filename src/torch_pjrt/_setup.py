"""Everything that importing the package does to torch. None of it loads the plugin."""

import atexit

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_pjrt import _C, device_module, distributed, patches, plugin, steps


def register_with_torch() -> None:
    _C.set_plugin_chooser(plugin.choose)
    torch._register_device_module("xla", device_module)
    register_optimizer_step_post_hook(steps.after_optimizer_step)
    distributed.register()
    patches.apply()
    atexit.register(steps.finish_process)
