"""Describes a PJRT plugin of your own, for PJRT_DEVICE to choose by name."""

from importlib import metadata

from torch_pjrt import plugin, ranks
from torch_pjrt.plugins import descriptions


class DevicePlugin:
    def library_path(self) -> str:
        raise NotImplementedError(f"{type(self).__name__} must define library_path")

    def client_create_options(self) -> descriptions.ClientOptions:
        return {}

    def physical_chip_count(self) -> int:
        """The number of ranks that `launch` starts."""
        return 1

    def host_index(self) -> int:
        return ranks.rank() // ranks.local_world_size()

    def configure_single_process(self) -> None:
        """Called before the library is loaded, by a process that is alone."""

    def configure_multiprocess(self, local_rank: int, local_world_size: int) -> None:
        """Called before the library is loaded, by each rank of several."""

    def requires_xla_coordinator(self) -> bool:
        """Whether the plugin needs a key-value store. That of torch.distributed serves."""
        return False


#: By name, in upper case.
_registered: dict[str, DevicePlugin] = {}


def register_plugin(name: str, device_plugin: DevicePlugin) -> None:
    def configure(place: ranks.Place) -> descriptions.ClientOptions:
        if place.is_alone:
            device_plugin.configure_single_process()
        else:
            device_plugin.configure_multiprocess(place.local_index, place.local_count)
        return device_plugin.client_create_options()

    description = plugin.Description(
        device_plugin.library_path,
        device_plugin.physical_chip_count,
        configure,
        joins_processes=device_plugin.requires_xla_coordinator(),
    )
    plugin.register(name, description)
    _registered[name.upper()] = device_plugin


def use_dynamic_plugins() -> None:
    """Registers the installed plugin that PJRT_DEVICE names, if there is one.

    Importing torch_xla has done so already, unless the variable was set after that.
    """
    if (name := plugin.device_type()) is None or plugin.is_registered(name):
        return
    for entry in metadata.entry_points(group="torch_xla.plugins"):
        if entry.name.upper() == name:
            register_plugin(name, entry.load()())
