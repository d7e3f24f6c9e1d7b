"""Opening objects that an earlier release pickled whole."""

import sys
from types import ModuleType


def alias_for_pickles(old_module: str, **objects: object) -> None:
    """Let pickles that name ``old_module`` find ``objects``, which have moved since."""
    vars(sys.modules.setdefault(old_module, ModuleType(old_module))).update(objects)
