"""Sorting dict keys that need not be comparable."""

from collections.abc import Collection
from typing import Any


def sorted_keys(keys: Collection[Any]) -> list[Any]:
    """Sort as ``sorted`` does. Where it cannot, numbers come first and the rest go by text."""
    try:
        return sorted(keys)
    except TypeError:
        return sorted(keys, key=lambda k: (0, k) if isinstance(k, (int, float)) else (1, str(k)))
