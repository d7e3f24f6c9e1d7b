"""Acts on a module once it has been imported, without importing it."""

import copy
import sys
from collections.abc import Callable, Collection
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatcher:
    """A finder that calls ``on_import`` for each of ``names``, now or when it is imported."""

    def __init__(self, names: Collection[str], on_import: Callable[[ModuleType], None]) -> None:
        self._names, self._on_import = names, on_import
        sys.meta_path.insert(0, self)
        for module in filter(None, map(sys.modules.get, names)):
            on_import(module)

    def close(self) -> None:
        self._names = ()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name not in self._names:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, *where) for finder in later)), None)
        if spec is None or spec.loader is None:
            return spec
        loader = spec.loader

        def exec_module(module: ModuleType) -> None:
            spec.loader = module.__loader__ = loader
            loader.exec_module(module)
            if name in self._names:
                self._on_import(module)

        spec.loader = copy.copy(loader)  # It may serve other modules too.
        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
