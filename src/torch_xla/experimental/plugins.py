"""Describes a PJRT plugin of your own, for PJRT_DEVICE to choose by name."""

from importlib import metadata

from torch_pjrt import plugin, ranks, settings


class DevicePlugin:
    def library_path(self) -> str:
        raise NotImplementedError(f"{type(self).__name__} must define library_path")

    def client_create_options(self) -> dict[str, settings.Option]:
        return {}

    def physical_chip_count(self) -> int:
        """The number of ranks that `launch` starts."""
        return 1

    def host_index(self) -> int:
        return ranks.rank() // ranks.local_world_size()

    def configure_single_process(self) -> None:
        """Called before the library is loaded, by a process that is alone on its host."""

    def configure_multiprocess(self, local_rank: int, local_world_size: int) -> None:
        """Called before the library is loaded, by each rank of several."""

    def requires_xla_coordinator(self) -> bool:
        return False


#: By name, in upper case.
_registered: dict[str, DevicePlugin] = {}


def register_plugin(name: str, device_plugin: DevicePlugin) -> None:
    def prepare() -> plugin.Library:
        if device_plugin.requires_xla_coordinator() and ranks.world_size() > 1:
            raise NotImplementedError(f"plugin {name} needs XLA's coordinator, which is not built")
        if ranks.local_world_size() > 1:
            device_plugin.configure_multiprocess(ranks.local_rank(), ranks.local_world_size())
        else:
            device_plugin.configure_single_process()
        return plugin.Library(device_plugin.library_path(), device_plugin.client_create_options())

    plugin.register(name, plugin.Kind(prepare, device_plugin.physical_chip_count))
    _registered[name.upper()] = device_plugin


def use_dynamic_plugins() -> None:
    """Registers the installed plugin that PJRT_DEVICE names, if there is one.

    Importing torch_xla has done so already, unless the variable was set after that.
    """
    if (name := plugin.device_type()) is None or plugin.is_known(name):
        return
    for entry in metadata.entry_points(group="torch_xla.plugins"):
        if entry.name.upper() == name:
            register_plugin(name, entry.load()())
