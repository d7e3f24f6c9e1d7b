"""Keeps averages of a model's tensors in step with the model, however that changes."""

import copy
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from pyutils._core.applied import Applicable
from pyutils._core.checks import abbreviate
from pyutils._core.sharding import local_shards
from pyutils._core.wrappers import match_names
from pyutils.ema._format import AverageFormat, overwrite
from pyutils.ema._model_tensors import ModelTensors, Route, find_ties, is_derived
from pyutils.ema._schedule import DeviceDecays
from pyutils.ema._step_hooks import StepHooks
from pyutils.ops.ema import Decays, Tensors, UpdatePlan, update_checked

Shadow = dict[str, Tensor]

_CACHES = ("_plan", "_route", "_device_decays", "_load_hook")


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Tracker(Applicable):
    """The base of `EMA` and `PostHocEMA`, which choose the decays.

    Shadow ``k`` moves with decay ``k``. Buffers that are copied take one more decay, which is 0.
    """

    _shadows: list[Shadow]
    # Defaults, which objects that an older version pickled rely on too.
    _plan: UpdatePlan | None = None
    _route: Route | None = None
    _load_hook: RemovableHandle | None = None
    _device_decays: DeviceDecays | None = None
    _skipped: Tensor | None = None
    _applied = 0

    def __init__(
        self,
        model: nn.Module,
        shadow_count: int,
        include: Callable[[str], bool] | None,
        buffers: str,
        average_format: AverageFormat,
    ) -> None:
        if not (include is None or callable(include)):
            raise TypeError(f"include must be a function of a name, got {include!r}")
        self.num_updates = 0
        self.backup: Shadow | None = None
        self._shadows = [{} for _ in range(shadow_count)]
        self._include = include
        self._buffers = buffers
        self._format = average_format
        self._tensors = ModelTensors(model)
        self._names: tuple[str, ...] = ()
        self._tied_to: dict[str, str] = {}
        self._index()

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in vars(self).items() if key not in _CACHES}
        model = self._tensors.model, self._tensors.prefix
        return state | {"_tensors": model, "_format": (self._format.dtype, self._format.device)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update((k, v) for k, v in state.items() if not k.endswith("_route"))
        if isinstance(state["_tensors"], tuple):  # Up to version 0.2.0 these two were objects.
            self._tensors, self._format = (
                object.__new__(ModelTensors),
                object.__new__(AverageFormat),
            )
            self._tensors.__setstate__(state["_tensors"])
            self._format.dtype, self._format.device = state["_format"]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tracker":
        twin = memo[id(self)] = object.__new__(type(self))
        state = self.__getstate__()
        model, prefix = state.pop("_tensors")
        # A copy of the model made for this alone would be freed at once.
        followed = memo.get(id(model), model), prefix
        twin.__setstate__(copy.deepcopy(state, memo) | {"_tensors": followed})
        return twin

    def update(self) -> None:
        raise NotImplementedError

    def attach(self, optimizer: torch.optim.Optimizer) -> RemovableHandle:
        """Update after each real step of ``optimizer``, until the handle's ``remove()``."""
        return StepHooks(optimizer, self._update_unless)

    def _update_unless(self, skipped: Tensor | None) -> None:
        self._skipped = skipped
        try:
            self.update()
        finally:
            self._skipped = None

    def _check_not_applied(self) -> None:
        if self.backup is not None:
            raise RuntimeError("cannot update while the average is applied: call restore() first")

    def _trained_entry(self) -> dict[str, Shadow]:
        """A model that is saved while the average is applied lacks these, so our state has them."""
        return {} if self.backup is None else {"trained": dict(self.backup)}

    def _average(self, decays: Decays) -> None:
        if (skipped := self._skipped) is not None:
            if not isinstance(decays, Tensor):
                decays = self._on_device(decays, skipped.device)
            # A decay of 1 moves nothing.
            decays.clamp_(min=skipped.to(decays.device)).clamp_(max=1)
        # Resharding takes longer than updating, so it waits for a sign that it is needed.
        if self._try_plan(decays) or (self._tensors.reshard() and self._try_plan(decays)):
            return
        averages, weights = self._pair_up(tuple(self._aligned_weights().values()))
        self._plan = update_checked(averages, weights, decays, self._decay_indices)

    def _try_plan(self, decays: Decays) -> bool:
        if torch.compiler.is_compiling() or self._plan is None:
            return False
        weights = self._follow()
        return weights is not None and self._plan.try_update(*self._pair_up(weights), decays)

    def _pair_up(self, weights: Tensors) -> tuple[Tensors, Tensors]:
        """List a weight's averages side by side, so that the kernel reads it once for them all."""
        shadows = self._shadows
        if len(shadows) == 1:
            return tuple(shadows[0].values()), weights
        averages = zip(*(shadow.values() for shadow in shadows), strict=True)
        sources = zip(*[weights] * len(shadows), strict=True)
        return tuple(chain.from_iterable(averages)), tuple(chain.from_iterable(sources))

    def _on_device(self, decays: Sequence[float | Tensor], device: torch.device) -> Tensor:
        if self._device_decays is None:
            self._device_decays = DeviceDecays()
        return self._device_decays.fill(decays, device)

    def _apply(self, index: int) -> None:
        if self.backup is not None:
            raise RuntimeError("the average is already applied: call restore() first")
        weights = self._aligned_weights()
        shadow = self._shadows[index]
        self.backup = {n: w.detach().to(shadow[n].device, copy=True) for n, w in weights.items()}
        self._applied = index
        overwrite((weights, shadow))

    def _restore(self) -> None:
        if self.backup is None:
            raise RuntimeError("nothing to restore: the average is not applied")
        overwrite((self._tensors.find(self.backup), self.backup))
        self.backup = None

    @contextmanager
    def _unapplied(self) -> Iterator[None]:
        if self.backup is None:
            yield
            return
        self._restore()
        try:
            yield
        finally:
            self._apply(self._applied)

    def _load(
        self, saved: Sequence[Mapping[str, Tensor]], trained: Shadow | None, strict: bool
    ) -> IncompatibleKeys:
        """Copy in a saved shadow for each of ours, or raise and change nothing."""
        weights = self._aligned_weights()
        # The saved run may have unfrozen layers that this one has not got to yet.
        candidates = {**self._frozen(), **weights}
        matches = match_names(saved[0], candidates)
        missing = [name for name in weights if name not in matches]
        unexpected = sorted(saved[0].keys() - matches.values())
        if (missing or unexpected) and (strict or not matches):
            raise ValueError(
                f"the saved average does not fit this EMA: it lacks {abbreviate(missing)}, "
                f"and has in excess {abbreviate(unexpected)}"
            )

        def destination(shadow: Shadow, name: str) -> Tensor:
            if name in weights and not shadow[name].is_meta:
                return shadow[name]
            weight = candidates[name]
            if weight.is_meta:  # its values are yet to be loaded, so the saved ones wait on the CPU
                weight = torch.empty_like(weight, device="cpu")
            return self._format.new_average(weight, name)

        targets = [{name: destination(own, name) for name in matches} for own in self._shadows]
        sources = [{name: theirs[found] for name, found in matches.items()} for theirs in saved]
        overwrite(*zip(targets, sources, strict=True))
        for shadow, loaded in zip(self._shadows, targets, strict=True):
            shadow.update(loaded)
        self._plan = None
        if trained is not None:
            # The model's half of that checkpoint has been loaded, or else is about to be.
            model, own = self._tensors.model, {n: trained[found] for n, found in matches.items()}
            _undo_apply(targets, own, model)
            undo = partial(_undo_apply, targets, own)
            self._load_hook = model.register_load_state_dict_post_hook(undo)
        return IncompatibleKeys(missing, unexpected)

    def _model_state(self, tracked: Mapping[str, Tensor]) -> dict[str, Any]:
        """The bare model's state dict, in which the ``tracked`` weights can be told by identity."""
        state = self._tensors.state()
        shown = {id(value) for value in state.values() if isinstance(value, Tensor)}
        hidden = [name for name, weight in tracked.items() if id(weight) not in shown]
        if hidden and shown.difference(map(id, self._tensors.everything().values())):
            raise RuntimeError(
                f"the model's state_dict() holds other tensors in place of {abbreviate(hidden)}, "
                "so their averages have no place in it: call it while the average is applied"
            )
        return state

    def _follow(self) -> Tensors | None:
        """The model's tensor for each name in a shadow, or None if it is time to `_index`."""
        if self._route is None or tuple(self._shadows[0]) != self._names:
            return None
        if (found := self._route.follow()) is None:
            return None
        count, tie_count = len(self._names), 2 * len(self._tied_to)
        tied, frozen = found[count : count + tie_count], found[count + tie_count :]
        if tied and any(map(operator.is_not, tied[::2], tied[1::2])):
            return None
        if frozen and any(weight is not None and weight.requires_grad for weight in frozen):
            return None
        return found[:count]

    def _is_included(self, name: str) -> bool:
        return self._include is None or self._include(name)

    def _frozen(self) -> dict[str, Tensor]:
        parameters, tracked = self._tensors.parameters().items(), self._shadows[0]
        return {n: p for n, p in parameters if n not in tracked and self._is_included(n)}

    def _index(self) -> Tensors:
        """Match the shadows, which callers may have replaced, to the model as it is now."""
        available = self._tensors.everything()
        matches = match_names(self._shadows[0], available)
        if unknown := sorted(self._shadows[0].keys() - matches.values()):
            raise RuntimeError(f"the model has no {abbreviate(unknown)}, which the EMA tracks")
        if lost := [name for name in self._names if name in available and name not in matches]:
            advice = "give a partial state to a new EMA's load_state_dict(state, strict=False)"
            raise RuntimeError(f"shadow has lost {abbreviate(lost)}; {advice}")

        buffers = self._tensors.buffers()
        wanted = [name for name, p in self._tensors.parameters().items() if p.requires_grad]
        wanted += list(buffers) if self._buffers != "ignore" else []
        added = [name for name in wanted if name not in matches and self._is_included(name)]
        shadows = [{name: old[found] for name, found in matches.items()} for old in self._shadows]
        for shadow in shadows:
            for name in added:
                shadow[name] = self._format.new_average(available[name], name)
                if (partner := self._tied_to.get(name)) in shadow:
                    overwrite(({name: shadow[name]}, {name: shadow[partner]}))

        self._shadows, self._names, self._plan, self._route = shadows, tuple(shadows[0]), None, None
        copied = {n for n in buffers if self._buffers == "copy" or is_derived(n, available)}
        count = len(shadows)
        self._decay_indices = [
            count if name in copied else k for name in self._names for k in range(count)
        ]
        if not torch.compiler.is_compiling():  # whose guards notice a change instead
            self._tied_to = find_ties(available)
            ties = chain.from_iterable(self._tied_to.items())
            self._route = self._tensors.route_to([*self._names, *ties, *self._frozen()])
        return tuple(available[name] for name in self._names)

    def _aligned_weights(self) -> dict[str, Tensor]:
        """The model's tensors by name, after fitting each average to any move or cast."""
        if self._load_hook is not None:  # The resume is over.
            self._load_hook.remove()
            self._load_hook = None
        self._tensors.reshard()
        found = None if torch.compiler.is_compiling() else self._follow()
        found = self._index() if found is None else found
        weights = dict(zip(self._names, found, strict=True))
        for name, weight in weights.items():
            if weight is None:
                raise RuntimeError(f"the model's {name!r}, which the EMA tracks, is now None")
            for shadow in self._shadows:
                if (fitted := self._format.fit(shadow[name], weight, name)) is not shadow[name]:
                    shadow[name] = fitted
        return weights


def _undo_apply(shadows: list[Shadow], trained: Shadow, model: nn.Module, *_: object) -> None:
    """Give ``model`` the ``trained`` weights, if it holds one of the averages in their place."""
    weights = ModelTensors(model).find(trained)
    if any(all(holds(weights[name], shadow[name]) for name in trained) for shadow in shadows):
        overwrite((weights, trained))


def holds(weight: Tensor, value: Tensor) -> bool:
    """Whether this rank's part of ``weight`` is as ``value`` would leave it if copied in."""
    weight, value = local_shards(weight.detach(), value)
    return not weight.is_meta and torch.equal(weight, value.to(weight))
