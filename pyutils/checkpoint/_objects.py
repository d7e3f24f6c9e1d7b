"""The objects of a `Checkpointer`: which kinds it takes, and how each gives and takes state."""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from pyutils._core import optimizers as _optimizers
from pyutils._core.nested import KeyPath, leaves_by_path, map_by_path
from pyutils._core.random_state import get_random_state
from pyutils._core.state_dicts import load_state
from pyutils._core.wrappers import unwrap
from pyutils.checkpoint import _data_loaders


def check_objects(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Return the objects that are not None, with models unwrapped."""
    if not isinstance(objects, Mapping):
        raise TypeError(f"objects must map names to objects, got a {type(objects).__name__}")
    for name, item in objects.items():
        if not isinstance(name, str):
            raise TypeError(f"the names in objects must be strings, got {name!r}")
        is_plain_loader = isinstance(item, DataLoader) and _data_loaders.has_no_state(item)
        if _is_plain_dict(item):
            _check_plain_dict(name, item)
        elif item is not None and (is_plain_loader or not _is_stateful(item)):
            hint = "use torchdata's StatefulDataLoader" if is_plain_loader else "put it in a dict"
            raise TypeError(
                f"objects[{name!r}] needs state_dict and load_state_dict, "
                f"which a {type(item).__name__} lacks; {hint}"
            )
    return {
        name: unwrap(item) if isinstance(item, nn.Module) else item
        for name, item in objects.items()
        if item is not None
    }


def of_type(objects: Mapping[str, Any], kind: type) -> dict[str, Any]:
    return {name: item for name, item in objects.items() if isinstance(item, kind)}


def first_parameters(objects: Mapping[str, Any]) -> Iterator[Any]:
    for item in objects.values():
        if isinstance(item, nn.Module):
            yield next(item.parameters(), None)
        elif isinstance(item, Optimizer):
            yield next(_optimizers.parameters(item), None)


def on_accelerator(objects: Mapping[str, Any]) -> bool:
    return any(isinstance(p, torch.Tensor) and not p.is_cpu for p in first_parameters(objects))


def capture(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a rank saves. It shares its tensors with the objects."""
    contents: dict[str, Any] = {"objects": {n: _state_of(n, x) for n, x in objects.items()}}
    optimizers = of_type(objects, Optimizer)
    shapes = {name: _optimizers.shapes_to_record(item) for name, item in optimizers.items()}
    if shapes := {name: found for name, found in shapes.items() if found}:
        contents["shapes"] = shapes
    if partitioned := [name for name, item in optimizers.items() if _optimizers.is_zero(item)]:
        contents["partitioned"] = partitioned
    # Last, because a loader that has not started draws a seed in its `state_dict`.
    loaders = of_type(objects, DataLoader)
    contents["generators"] = {n: _data_loaders.generator_state(x) for n, x in loaders.items()}
    contents["random"] = get_random_state()
    return contents


def live_states(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state of each object that can give one now. The others can still take one."""
    states = {}
    for name, item in objects.items():
        if not (isinstance(item, DataLoader) and _data_loaders.loads_lazily(item)):
            with suppress(Exception):
                states[name] = _state_of(name, item)
    return states


def load_object(item: Any, state: Any, source: str, shapes: _optimizers.Shapes | None) -> None:
    if isinstance(item, Optimizer):
        _optimizers.load_optimizer(item, state, shapes)
    elif isinstance(item, nn.Module):
        load_state(item, state, strict=True, source=source)
    elif _is_plain_dict(item):
        _load_plain_dict(item, state)
    else:
        item.load_state_dict(state)


def _state_of(name: str, item: Any) -> Any:
    if _is_plain_dict(item):
        _check_plain_dict(name, item)
        return dict(item)
    return _optimizers.partition_state(item) if _optimizers.is_zero(item) else item.state_dict()


def _is_stateful(item: object) -> bool:
    return hasattr(item, "state_dict") and hasattr(item, "load_state_dict")


def _is_plain_dict(item: object) -> bool:
    # Asked of the class, because some dicts answer every attribute with an item or with None.
    return isinstance(item, MutableMapping) and not _is_stateful(type(item))


def _check_plain_dict(name: str, item: Mapping[str, Any]) -> None:
    for path, value in leaves_by_path(item):
        if _is_stateful(type(value)):
            place = "".join(f"[{key!r}]" for key in (name, *path))
            raise TypeError(
                f"objects{place} is a {type(value).__name__}, which restoring a dict would replace "
                "with a copy: give it a name of its own in objects"
            )


@torch.no_grad()
def _load_plain_dict(item: MutableMapping[Any, Any], state: Any) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"a dict cannot take the saved {type(state).__name__}")
    live = dict(leaves_by_path(item))

    def place(path: KeyPath, value: Any) -> Any:
        old = live.get(path)
        if not (isinstance(old, torch.Tensor) and isinstance(value, torch.Tensor)):
            return value
        # An optimizer may hold a trained tensor. Any other may be a view of someone's data.
        if old.requires_grad and old.is_leaf and old.shape == value.shape:
            return old.copy_(value)
        return value.to(old.device)

    restored = map_by_path(place, dict(state))
    item.clear()
    item.update(restored)
