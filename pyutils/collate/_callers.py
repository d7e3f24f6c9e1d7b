"""Recognizes frameworks that use a loader in a way that it must adapt to, and do not say so."""

import sys
from typing import Any

_FRAMEWORKS = ("accelerate.", "lightning.", "pytorch_lightning.")


def find_caller(*class_names: str) -> Any:
    """The nearest framework object of such a class that has a method on the stack, or None."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_globals.get("__name__", "").startswith(_FRAMEWORKS):
            caller = frame.f_locals.get("self")
            if type(caller).__name__ in class_names:
                return caller
    return None
