"""Splits a batch into one column of samples for each field, and names and inspects fields."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from pyutils._core.nested import Kind, children, classify

MAX_DEPTH = 64
# Containers that repeat one another can stand for any number of values, in little memory.
MAX_VALUES = 2**28

_TEXT = (str, bytes, type(None))
_NOT_CONTAINERS = {bool, int, float, complex, *_TEXT}

Path = tuple[Hashable, ...]
Samples = Sequence[Any]


def name_field(path: Path) -> str:
    return f"field {path[0] if len(path) == 1 else path!r}" if path else "the batch"


def name_sample(index: int, path: Path) -> str:
    return f"{name_field(path)} of sample {index}" if path else f"sample {index}"


def as_samples(batch: Iterable[Any], argument: str) -> Samples:
    if not isinstance(batch, (list, tuple)):
        if isinstance(batch, (str, bytes, Mapping)) or not isinstance(batch, Iterable):
            raise TypeError(f"{argument} must be a list of samples, got {type(batch).__name__}")
        batch = list(batch)
    if not batch:
        raise ValueError(f"{argument} is empty: it needs at least one sample")
    return batch


def is_sequence(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes))


def check_depth(depth: int, where: str) -> None:
    if depth >= MAX_DEPTH:
        raise ValueError(f"{where} is nested more than {MAX_DEPTH} deep, or contains itself")


def check_size(samples: Samples, path: Path) -> None:
    """Refuse too many values, in a time that depends only on the number of distinct containers."""
    counts: dict[int, tuple[Any, int]] = {}  # holds each container, so that its id stays its own

    def count(node: Any, depth: int) -> int:
        if id(node) not in counts:
            kind = classify(node)
            if kind is Kind.LEAF or depth > MAX_DEPTH:
                return 1
            counts[id(node)] = node, 1  # a cycle is reported when its depth shows
            items = node if kind in (Kind.LIST, Kind.TUPLE) else (children(node) or {}).values()
            flat = _NOT_CONTAINERS.issuperset(map(type, items))
            total = len(items) if flat else sum(count(item, depth + 1) for item in items)
            counts[id(node)] = node, max(total, 1)
        return counts[id(node)][1]

    total = 0
    for index, sample in enumerate(samples):
        total += count(sample, 0)
        if total > MAX_VALUES:
            raise ValueError(
                f"{name_sample(index, path)} takes the batch past the limit of {MAX_VALUES:,} "
                "values in Python containers: use arrays or tensors"
            )


def is_text(samples: Samples, path: Path) -> bool:
    """Whether a field holds strings or None, alone or in lists, such as words before their ids."""
    if isinstance(samples[0], _TEXT):
        require_alike(samples, path, lambda sample: isinstance(sample, _TEXT))
        return True
    for sample in samples:
        if not isinstance(value := _descend(sample, 0)[0], (list, tuple)):
            holds_words = isinstance(value, (str, bytes)) and isinstance(samples[0], list)
            if holds_words:
                require_alike(samples, path, lambda sample: isinstance(sample, (list, tuple)))
            return holds_words
    return False


def require_alike(samples: Samples, path: Path, is_alike: Callable[[Any], bool]) -> None:
    """Raise unless ``is_alike``, which looks only at a value's type, holds for every sample."""
    if len(set(map(type, samples))) == 1:
        return
    for index, sample in enumerate(samples):
        if not is_alike(sample):
            raise TypeError(
                f"{name_sample(index, path)} has type {type(sample).__name__}, "
                f"but sample 0 has {type(samples[0]).__name__}"
            )


def split(kind: Kind, samples: Samples, path: Path) -> dict[Hashable, Samples]:
    """``kind`` is that of the first sample."""
    if len(path) >= MAX_DEPTH:
        check_depth(len(path), name_field(path[:1]))
    if kind is Kind.MAPPING:
        return _split_mappings(samples, path)
    if kind is Kind.DATACLASS:
        return _split_dataclasses(samples, path)
    return _split_sequences(samples, path)


def _split_mappings(samples: Samples, path: Path) -> dict[Hashable, Samples]:
    require_alike(samples, path, lambda sample: classify(sample) is Kind.MAPPING)
    keys = samples[0].keys()
    for index, sample in enumerate(samples):
        if sample.keys() != keys:
            _compare_keys(samples[0], sample, name_sample(index, path))
    return {key: [sample[key] for sample in samples] for key in list(keys)}


def _compare_keys(first: Mapping[Any, Any], sample: Mapping[Any, Any], where: str) -> None:
    for key in sample:
        if key not in first:
            raise ValueError(f"{where} has the key {key!r}, which sample 0 lacks")
    for key in first:
        if key not in sample:
            raise ValueError(f"{where} lacks the key {key!r}, which sample 0 has")


def _split_sequences(samples: Samples, path: Path) -> dict[Hashable, Samples]:
    """The keys are field names for namedtuples, and otherwise indices."""
    require_alike(samples, path, is_sequence)
    size, names = len(samples[0]), getattr(samples[0], "_fields", None)
    for index, sample in enumerate(samples):
        if len(sample) != size:
            where = name_sample(index, path)
            raise ValueError(f"{where} has {len(sample)} items, but sample 0 has {size}")
        if names and getattr(sample, "_fields", names) != names:
            where = name_sample(index, path)
            raise ValueError(f"{where} has the fields {sample._fields}, but sample 0 has {names}")
    return dict(zip(names or range(size), zip(*samples, strict=True), strict=True))


def _split_dataclasses(samples: Samples, path: Path) -> dict[Hashable, Samples]:
    require_alike(samples, path, lambda sample: type(sample) is type(samples[0]))
    names = [field.name for field in dataclasses.fields(samples[0])]
    return {name: [getattr(sample, name) for sample in samples] for name in names}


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
    return isinstance(number, int)


def names_labels(key: Hashable) -> bool:
    return isinstance(key, str) and key.endswith("labels")


def rank_of(value: Any) -> int:
    first, depth = _descend(value, 0)
    return depth + (1 if isinstance(first, (list, tuple)) else getattr(first, "ndim", 0))


def is_as_long_as(samples: Samples, key: Hashable, other: Hashable) -> bool:
    """Whether two fields have the same length in every sample."""
    try:
        return all(len(sample[key]) == len(sample[other]) for sample in samples)
    except (KeyError, TypeError):
        return False
