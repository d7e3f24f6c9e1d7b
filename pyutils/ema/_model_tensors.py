"""Finds a model's parameters and buffers by name, fast enough to do on every step."""

import copy
import operator
import sys
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from pyutils._core.sharding import sharded_modules
from pyutils._core.torch_compat import (
    CHECKPOINTED_CHILD,
    non_persistent_buffers,
    own_buffers,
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

    def __getstate__(self) -> tuple[nn.Module, str]:
        return self.model, self._prefix

    def __setstate__(self, state: tuple[nn.Module, str]) -> None:
        self._model = weakref.ref(state[0])
        self._prefix = state[1]
        self._sharded: list[weakref.ref[Any]] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModelTensors":
        # A copy of the model made for this alone would be freed at once.
        twin = copy.copy(self)
        twin.__setstate__((memo.get(id(self.model), self.model), self._prefix))
        return twin

    @property
    def model(self) -> nn.Module:
        model = self._model()
        if model is None:
            raise RuntimeError("the model has been freed; the EMA does not keep it alive")
        return model

    @property
    def is_alive(self) -> bool:
        return self._model() is not None

    def parameters(self, aliases: bool = False) -> dict[str, nn.Parameter]:
        """All parameters; with ``aliases``, a tied one under each of its names."""
        self._sharded = [weakref.ref(module) for module in sharded_modules(self.model)]
        self.reshard()
        # A model's own override of this method need not give names that lead anywhere.
        return dict(nn.Module.named_parameters(self.model, self._prefix[:-1], True, not aliases))

    def buffers(self, aliases: bool = False) -> dict[str, Tensor]:
        """The buffers that a state dict would hold. The others are caches."""
        named = nn.Module.named_buffers(self.model, self._prefix[:-1], True, not aliases)
        return {name: buffer for name, buffer in named if self._is_persistent(name)}

    def everything(self) -> dict[str, Tensor]:
        return {**self.parameters(aliases=True), **self.buffers(aliases=True)}

    def find(self, names: Collection[str]) -> dict[str, Tensor]:
        """The tensors with these names, whichever wrappers the names have been through."""
        available = self.everything()
        matches = match_names(available, names)
        if missing := [name for name in names if name not in matches]:
            raise ValueError(f"the model has no {some(missing)}")
        return {name: available[found] for name, found in matches.items()}

    def state(self) -> dict[str, Any]:
        """The bare model's state dict, holding the parameters and buffers themselves."""
        self.parameters()
        state = self.model.state_dict(keep_vars=True)
        # The dot in front keeps a layer that is merely named `module`.
        return {strip_prefixes(f".{name}")[1:]: value for name, value in state.items()}

    def reshard(self) -> bool:
        """Put FSDP2's shards back, if it has any. A forward with no backward leaves some out."""
        for reference in self._sharded:
            if (module := reference()) is not None:
                module.reshard()
        return bool(self._sharded)

    def route_to(self, names: Iterable[str]) -> "Route":
        return Route(self.model, [name.removeprefix(self._prefix) for name in names])

    def _is_persistent(self, name: str) -> bool:
        path, _, key = name.removeprefix(self._prefix).rpartition(".")
        owner: Any = self.model
        for part in filter(None, path.split(".")):
            owner = own_children(owner)[part]
        return key not in non_persistent_buffers(owner)


class Route:
    """Remembers which of a model's dictionaries hold some of its tensors."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        # Interned, so that a lookup compares addresses and not text.
        self._keys = [sys.intern(name.rpartition(".")[2]) for name in names]
        self._tables: list[dict[str, Tensor]] = []
        on_the_way: dict[int, Any] = {id(model): model}
        parents: dict[int, Any] = {}
        for name, key in zip(names, self._keys, strict=True):
            owner: Any = model
            for part in name.split(".")[:-1]:
                parents[id(owner)] = owner
                owner = own_children(owner)[part]
                on_the_way[id(owner)] = owner
            parameters = own_parameters(owner)
            self._tables.append(parameters if key in parameters else own_buffers(owner))
        self._families = [(weakref.ref(parent), _children(parent)) for parent in parents.values()]

        # `fully_shard` changes a model's class, and may then show gathered copies of its weights.
        self._root, self._root_type = weakref.ref(model), type(model)

        # A module's death releases the tensors, and ends the route before its id can be reused.
        tables = self._tables
        self._watches = [weakref.ref(m, lambda _: tables.clear()) for m in on_the_way.values()]

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy's tables would belong to no model, so it is a route that has ended.
        return Route, (nn.Module(), []), {"_keys": [""]}

    def follow(self) -> tuple[Tensor, ...] | None:
        """The tensors that are there now, or None if the model's structure has changed."""
        if not self._keys:
            return ()
        if len(self._tables) != len(self._keys) or type(self._root()) is not self._root_type:
            return None
        for parent, children in self._families:
            if _children(parent()) != children:
                return None
        try:
            return tuple(map(operator.getitem, self._tables, self._keys))
        except KeyError:
            return None


def _children(module: Any) -> list[int]:
    return list(map(id, own_children(module).values()))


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


def some(names: Iterable[str], most: int = 5) -> str:
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more or "nothing"
