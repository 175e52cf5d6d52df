"""Runs code when a module is imported, so that patching Dynamo does not mean importing it."""

import importlib.util
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType

Patch = Callable[[ModuleType], None]

_patches: defaultdict[str, list[Patch]] = defaultdict(list)


class _WatchedSpec(ModuleSpec):
    """The import system clears `_initializing` when the module's code has run, or has failed."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value and self.name in sys.modules:
            for patch in _patches[self.name]:
                patch(sys.modules[self.name])


class _Watcher:
    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _patches or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec is not None:
            spec.__class__ = _WatchedSpec
        return spec


sys.meta_path.insert(0, _Watcher())


def after_import(name: str, patch: Patch) -> None:
    _patches[name].append(patch)
    if (module := sys.modules.get(name)) is None:
        return
    if getattr(module.__spec__, "_initializing", False):  # It is what has imported torch.
        module.__spec__.__class__ = _WatchedSpec
    else:
        patch(module)


def after_library_import(name: str, patch: Patch) -> None:
    """A library's version is not pinned, and one that no longer fits must still be importable."""

    def try_to_patch(module: ModuleType) -> None:
        try:
            patch(module)
        except AttributeError as error:
            message = f"torch-pjrt does not know this version of {name}, which matters only on xla"
            warnings.warn(f"{message}: {error}", stacklevel=1)

    after_import(name, try_to_patch)
