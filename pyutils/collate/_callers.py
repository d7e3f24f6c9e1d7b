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


def take_state_from_lightning(loader: object) -> Any:
    """Lightning loads no loader's state if it takes the checkpoint for the end of an epoch."""
    loop = find_caller("_FitLoop")
    states = getattr(loop, "_combined_loader_states_to_load", None)
    if states and loop._combined_loader is not None:
        stateful = [each for each in loop._combined_loader.flattened if hasattr(each, "state_dict")]
        if loader in stateful and len(stateful) == len(states):
            index = stateful.index(loader)
            state, states[index] = states[index], None
            return state
    return None
