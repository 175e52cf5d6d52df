"""Runs code when a module is imported, so that patching Dynamo does not mean importing it."""

import importlib.util
import sys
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
