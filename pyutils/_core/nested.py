"""Walking batches, outputs and states that nest mappings, sequences and dataclasses."""

import copy
import dataclasses
import enum
from collections import UserDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

# The keys and indices that lead to a value.
KeyPath = tuple[Hashable, ...]
Stop = Callable[[Any], bool] | None


class Kind(enum.Enum):
    LEAF = enum.auto()
    MAPPING = enum.auto()
    LIST = enum.auto()
    TUPLE = enum.auto()
    NAMEDTUPLE = enum.auto()
    DATACLASS = enum.auto()


# Most values are of these types, and asking an abstract base class takes far longer.
_KINDS: dict[type, Kind] = {dict: Kind.MAPPING, list: Kind.LIST, tuple: Kind.TUPLE} | dict.fromkeys(
    (torch.Tensor, np.ndarray, int, float, str), Kind.LEAF
)


def classify(node: Any) -> Kind:
    """Say which kind of container ``node`` is. Every walker in the package asks here."""
    if (kind := _KINDS.get(type(node))) is not None:
        return kind
    if isinstance(node, Mapping):
        return Kind.MAPPING
    if isinstance(node, tuple):
        return Kind.NAMEDTUPLE if hasattr(node, "_make") else Kind.TUPLE
    if isinstance(node, list):
        return Kind.LIST
    return Kind.DATACLASS if dataclasses.is_dataclass(type(node)) else Kind.LEAF


def children(node: Any) -> dict[Any, Any] | None:
    """Return a container's items by key, index or field name, or None for a leaf."""
    match classify(node):
        case Kind.LEAF:
            return None
        case Kind.MAPPING:
            return dict(node)
        case Kind.DATACLASS:
            return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
        case _:
            return dict(enumerate(node))


def rebuild(node: Any, items: dict[Any, Any]) -> Any:
    """Return a container like ``node`` that holds ``items``, keyed as `children` keys them."""
    match classify(node):
        case Kind.LIST | Kind.TUPLE:
            return type(node)(list(items.values()))
        case Kind.NAMEDTUPLE:
            return node._make(items.values())
        case Kind.DATACLASS:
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
