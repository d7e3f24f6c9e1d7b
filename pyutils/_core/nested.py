"""Walking batches, outputs and states that nest mappings, sequences and dataclasses."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

# The keys and indices that lead to a value.
KeyPath = tuple[Hashable, ...]
Stop = Callable[[Any], bool] | None


def children(node: Any) -> dict[Any, Any] | None:
    """Return a container's items by key, index or field name, or None for a leaf."""
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, (list, tuple)):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def rebuild(node: Any, items: dict[Any, Any]) -> Any:
    """Return a container like ``node`` that holds ``items``, keyed as `children` keys them."""
    if isinstance(node, (list, tuple)):
        return getattr(node, "_make", type(node))(list(items.values()))
    if not isinstance(node, Mapping):
        return with_fields(node, items)
    if not isinstance(node, (dict, UserDict)):
        return items  # A copy of an unknown mapping may share its storage with the original.
    result = copy.copy(node)
    for key, item in items.items():
        result[key] = item
    return result


def with_fields(instance: Any, fields: dict[str, Any]) -> Any:
    """Copy a dataclass, frozen or not, without the checks that its ``__init__`` may make."""
    result = copy.copy(instance)
    for name, value in fields.items():
        object.__setattr__(result, name, value)
    return result


def leaves_by_path(node: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield everything in ``node`` that is not a container, with the way to it."""
    if (items := children(node)) is None:
        yield path, node
    else:
        for key, item in items.items():
            yield from leaves_by_path(item, (*path, key))


def leaves(node: Any) -> Iterator[Any]:
    return (leaf for _, leaf in leaves_by_path(node))


def map_by_path(
    function: Callable[[KeyPath, Any], Any], node: Any, stop: Stop = None, path: KeyPath = ()
) -> Any:
    """Apply ``function`` to each path and leaf. A container that satisfies ``stop`` is a leaf."""
    if (stop and stop(node)) or (items := children(node)) is None:
        return function(path, node)
    mapped = {key: map_by_path(function, item, stop, (*path, key)) for key, item in items.items()}
    return rebuild(node, mapped)


def map_nested(function: Callable[[Any], Any], node: Any, stop: Stop = None) -> Any:
    return map_by_path(lambda _, leaf: function(leaf), node, stop)


def rows(node: Any) -> int | None:
    """Return the length of a tensor or array, or None if ``node`` is neither or is 0-d."""
    return len(node) if isinstance(node, (torch.Tensor, np.ndarray)) and node.ndim else None


def holds_samples(node: Any, size: int) -> bool:
    """Return whether ``node`` has one entry for each sample in a batch of ``size``."""
    if type(node) not in (list, tuple):
        return rows(node) == size
    if len(node) != size or len(set(map(type, node))) != 1:
        return False
    # In a batch of two, [inputs, labels] has the right length by chance.
    return not all(_is_field(item, size) for item in node)


def _is_field(node: Any, size: int) -> bool:
    if type(node) in (list, tuple) and len(node) == size:
        return True
    return {rows(leaf) for leaf in leaves(node)} - {None} == {size}
