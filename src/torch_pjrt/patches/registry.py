"""How a patch is declared, applied and reported.

A patch is a generator that takes its target module and yields the edits to make. They are made
together or not at all, so a version of the target that no longer fits costs one warning.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, MutableMapping
from types import ModuleType
from typing import Any

from torch_pjrt._import_hook import after_import

_ABSENT = object()


@dataclasses.dataclass(frozen=True)
class Add:
    """Sets an attribute of a module or a class."""

    owner: object
    name: str
    value: object

    def make(self, undo: contextlib.ExitStack) -> None:
        before = vars(self.owner).get(self.name, _ABSENT)
        setattr(self.owner, self.name, self.value)
        if before is _ABSENT:
            undo.callback(delattr, self.owner, self.name)
        else:
            undo.callback(setattr, self.owner, self.name, before)


class Replace(Add):
    """Sets an attribute that must exist: else the target has changed, and nothing would read it."""

    def make(self, undo: contextlib.ExitStack) -> None:
        getattr(self.owner, self.name)
        super().make(undo)


@dataclasses.dataclass(frozen=True)
class Put:
    """Sets an entry of a table."""

    table: MutableMapping[Any, Any]
    key: object
    value: object

    def make(self, undo: contextlib.ExitStack) -> None:
        if self.key in self.table:
            undo.callback(self.table.__setitem__, self.key, self.table[self.key])
        else:
            undo.callback(self.table.pop, self.key, None)
        self.table[self.key] = self.value


Edits = Iterator[Add | Put]
Editor = Callable[[ModuleType], Edits]


@dataclasses.dataclass
class Patch:
    """One editor on one target module."""

    editor: Editor
    target: str
    #: Why it did not apply.
    failure: str | None = None
    _module: ModuleType | None = None
    _undo: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)

    @property
    def name(self) -> str:
        return self.editor.__name__

    @property
    def is_tried(self) -> bool:
        return self._module is not None

    def apply(self, module: ModuleType) -> None:
        self._module = module
        try:
            with contextlib.ExitStack() as undo:
                for edit in list(self.editor(module)):
                    edit.make(undo)
                self._undo = undo.pop_all()
        except Exception as error:
            self.failure = f"{type(error).__name__}: {error}"
            # Under `-W error` the warning would become the failed import that this guards against.
            with contextlib.suppress(Warning):
                warnings.warn(
                    f"torch-pjrt does not know this version of {self.target}, so its patch "
                    f"{self.name} is left out ({self.failure})",
                    stacklevel=1,
                )

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Inside, the target is as it was. Tests use this to show that the patch is needed."""
        self._undo.close()
        try:
            yield
        finally:
            if self._module is not None:
                self.apply(self._module)


PATCHES: list[Patch] = []


def patch(*targets: str) -> Callable[[Editor], Editor]:
    """Declares a patch for each of these modules. Its docstring says why it is needed."""

    def declare(editor: Editor) -> Editor:
        PATCHES.extend(Patch(editor, target) for target in targets)
        return editor

    return declare


def apply_all() -> None:
    """Applies each patch as soon as its target has been imported."""
    for each in PATCHES:
        after_import(each.target, each.apply)
