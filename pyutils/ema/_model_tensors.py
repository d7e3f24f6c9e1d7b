"""Finds a model's parameters and buffers by name, fast enough to do on every step."""

import operator
import sys
import weakref
from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from pyutils._core.checks import abbreviate
from pyutils._core.sharding import find_shards
from pyutils._core.torch_compat import (
    CHECKPOINTED_CHILD,
    gathered_groups,
    non_persistent_buffers,
    own_buffers,
    own_child,
    own_children,
    own_parameters,
)
from pyutils._core.wrappers import match_names, strip_prefixes, unwrap


class ModelTensors:
    """Holds the model weakly, and sees parameters, buffers and layers that were replaced."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        # A wrapper may be dropped while the model inside it trains on.
        inner = unwrap(model)
        path = next(name for name, module in model.named_modules() if module is inner)
        # Of all wrappers, only the one for checkpointing keeps itself out of parameter names.
        prefix = f"{path}.".lstrip(".").replace(f"{CHECKPOINTED_CHILD}.", "")
        self.__setstate__((inner, prefix))

    def __setstate__(self, state: tuple[nn.Module, str]) -> None:
        self._model, self.prefix = weakref.ref(state[0]), state[1]

    @property
    def model(self) -> nn.Module:
        model = self._model()
        if model is None:
            raise RuntimeError("the model has been freed; the EMA does not keep it alive")
        return model

    def parameters(self, aliases: bool = False) -> dict[str, nn.Parameter]:
        """All parameters; with ``aliases``, a tied one under each of its names."""
        self.reshard()
        # A model's own override of this method need not give names that lead anywhere.
        return dict(nn.Module.named_parameters(self.model, self.prefix[:-1], True, not aliases))

    def buffers(self, aliases: bool = False) -> dict[str, Tensor]:
        """The buffers that a state dict would hold. The others are caches."""
        named = nn.Module.named_buffers(self.model, self.prefix[:-1], True, not aliases)
        return {name: buffer for name, buffer in named if self._is_persistent(name)}

    def everything(self) -> dict[str, Tensor]:
        return {**self.parameters(aliases=True), **self.buffers(aliases=True)}

    def find(self, names: Collection[str]) -> dict[str, Tensor]:
        """The tensors with these names, whichever wrappers the names have been through."""
        available = self.everything()
        matches = match_names(available, names)
        if missing := [name for name in names if name not in matches]:
            raise ValueError(f"the model has no {abbreviate(missing)}")
        return {name: available[found] for name, found in matches.items()}

    def state(self) -> dict[str, Any]:
        """The bare model's state dict, holding the parameters and buffers themselves."""
        state = self.model.state_dict(keep_vars=True)
        # The dot in front keeps a layer that is merely named `module`.
        return {strip_prefixes(f".{name}")[1:]: value for name, value in state.items()}

    def reshard(self) -> bool:
        """Undo FSDP2's gathering, also by a module above this one. True if there was any."""
        if torch.compiler.is_compiling() or not (groups := gathered_groups()):
            return False
        _, owners = find_shards(list(self.model.parameters()), groups)
        for group in owners:
            group.reshard()
        return bool(owners)

    def route_to(self, names: Iterable[str]) -> "Route":
        return Route(self.model, [name.removeprefix(self.prefix) for name in names])

    def _is_persistent(self, name: str) -> bool:
        owner, key = _locate(self.model, name.removeprefix(self.prefix))
        return key not in non_persistent_buffers(owner)


class Route:
    """Remembers which of a model's dictionaries hold the named tensors. Holds the model weakly."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        places = [_locate(model, name) for name in names]
        # Interned, so that a lookup compares addresses and not text.
        self._keys = [sys.intern(key) for _, key in places]
        self._tables = [
            own_parameters(owner) if key in own_parameters(owner) else own_buffers(owner)
            for owner, key in places
        ]

        # What shows a change: a parent's children, a table's size, and a slot that holds None.
        modules = list(model.modules())
        parents = [module for module in modules if own_children(module)]
        self._parents, self._children = list(map(weakref.ref, parents)), _children(parents)
        tables = [table(module) for module in modules for table in (own_parameters, own_buffers)]
        self._filled = [table for table in tables if len(table)]
        self._empty = [t for t in (*tables, *map(own_children, modules)) if not len(t)]
        self._size = sum(map(len, self._filled))
        self._vacant = [(t, key) for t in self._filled for key, value in t.items() if value is None]

        # A module's death releases the tensors, and ends the route before its id can be reused.
        held: list[list[Any]] = [self._tables, self._filled, self._vacant, self._parents]

        def end(_: object) -> None:
            for references in held:
                references.clear()

        self._watches = [weakref.ref(module, end) for module in modules]

    def follow(self) -> tuple[Tensor, ...] | None:
        """The tensors that are there now, or None if the model's structure has changed."""
        if len(self._tables) != len(self._keys) or sum(map(len, self._filled)) != self._size:
            return None
        if any(self._empty) or _children(ref() for ref in self._parents) != self._children:
            return None
        try:
            if any(table[key] is not None for table, key in self._vacant):
                return None
            return tuple(map(operator.getitem, self._tables, self._keys))
        except KeyError:
            return None


def _locate(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    *path, key = name.split(".")
    for part in path:
        model = own_child(model, part)
    return model, key


def _children(parents: Iterable[Any]) -> list[int]:
    return list(map(id, chain.from_iterable(own_children(parent).values() for parent in parents)))


def find_ties(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Map each further name of a tensor to its first."""
    first: dict[int, str] = {}
    return {n: first[id(t)] for n, t in tensors.items() if first.setdefault(id(t), n) != n}


def is_derived(buffer: str, names: Collection[str]) -> bool:
    """Whether a buffer helps to compute a weight, as in spectral norm and pruning.

    A mean of unit vectors or of masks is neither, and can make the weight explode.
    """
    *path, leaf = buffer.split(".")
    stem, _, suffix = buffer.rpartition("_")
    if suffix in ("u", "v", "mask") and f"{stem}_orig" in names:
        return True
    return "parametrizations" in path and not leaf.startswith("original")
