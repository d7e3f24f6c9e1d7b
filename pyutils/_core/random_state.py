"""Saving and restoring the global random generators.

The dict is part of the checkpoint format, and holds only what ``weights_only=True`` loads.
"""

import random
from typing import Any

import numpy as np
import torch


def get_random_state() -> dict[str, Any]:
    """Return the state of Python's, numpy's and torch's generators, without starting CUDA.

    ``cuda`` holds one state for each visible device, and is empty until CUDA has started.
    """
    return {
        "python": random.getstate(),
        "numpy": _arrays_to_lists(np.random.get_state(legacy=False)),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
    }


def set_random_state(state: dict[str, Any]) -> None:
    """Restore what `get_random_state` returned, skipping CUDA devices that are not here."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    # A `map_location` may have moved these, and generators take only CPU tensors.
    torch.set_rng_state(state["torch"].cpu())
    if state["cuda"] and torch.cuda.is_available():
        # A state set before CUDA starts is queued, and a queued seed would then overwrite it.
        torch.cuda.init()
        for device, device_state in enumerate(state["cuda"][: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(device_state.cpu(), device)


def _arrays_to_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _arrays_to_lists(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value
