"""Quick looks at a field of mappings, for the collators that decide by themselves what it is."""

import numbers
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from pyutils.collate._structure import MAX_DEPTH, Samples


def _descend(value: Any, end: int) -> tuple[Any, int]:
    """The first (0) or last (-1) item of nested lists, or an empty list; and its depth."""
    depth = 0
    while isinstance(value, (list, tuple)) and value and depth < MAX_DEPTH:
        value, depth = value[end], depth + 1
    return value, depth


def _is_numeric(value: Any) -> bool:
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.kind in "biufc"
    return isinstance(value, (int, float, complex, Tensor))


def first_number(samples: Samples, key: Hashable) -> Any:
    """The field's first number, tensor or array, or None if it holds other objects."""
    for sample in samples:
        # A sample that lacks the key is reported when the batch is split.
        value = sample.get(key) if isinstance(sample, (dict, Mapping)) else None
        first, _ = _descend(value, 0)
        if not isinstance(first, (list, tuple)):
            last, _ = _descend(value, -1)
            is_data = isinstance(last, (list, tuple)) or _is_numeric(last)
            return first if is_data and _is_numeric(first) and type(value) is not tuple else None
    return 0  # lists that are all empty collate as integers


def is_integer(number: Any) -> bool:
    if isinstance(number, Tensor):
        return not (number.is_floating_point() or number.is_complex())
    if isinstance(number, (np.ndarray, np.generic)):
        return number.dtype.kind in "biu"
    return isinstance(number, numbers.Integral)


def rank_of(value: Any) -> int:
    first, depth = _descend(value, 0)
    return depth + (1 if isinstance(first, (list, tuple)) else getattr(first, "ndim", 0))


def is_as_long_as(samples: Samples, key: Hashable, other: Hashable) -> bool:
    """Whether two fields have the same length in every sample."""
    try:
        return all(len(sample[key]) == len(sample[other]) for sample in samples)
    except (KeyError, TypeError):
        return False
