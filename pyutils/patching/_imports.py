"""Patches a module once it has been imported, without importing it."""

import copy
import sys
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from pyutils.patching._replacement import Replacement


class ImportWatcher:
    """A finder that installs each replacement, now or when its module is imported."""

    def __init__(self, replacements: list[Replacement], undo: ExitStack) -> None:
        self._replacements, self._undo = replacements, undo
        sys.meta_path.insert(0, self)
        undo.callback(sys.meta_path.remove, self)
        for name in sys.modules.keys() & {each.module for each in replacements}:
            self._install(name)

    def _install(self, name: str) -> None:
        for replacement in self._replacements:
            if replacement.module == name and self in sys.meta_path and sys.modules.get(name):
                replacement.install(sys.modules[name], self._undo)

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if all(each.module != name for each in self._replacements):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, *where) for finder in later)), None)
        if spec is None or (loader := spec.loader) is None:
            return spec

        def exec_module(module: ModuleType) -> None:
            spec.loader = module.__loader__ = loader
            loader.exec_module(module)
            self._install(name)

        spec.loader = copy.copy(loader)  # It may serve other modules too.
        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
