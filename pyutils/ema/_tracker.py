"""Keeps averages of a model's tensors in step with the model, however that changes."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from pyutils._core import torch_compat
from pyutils._core.applied import Applicable
from pyutils._core.sharding import is_dtensor
from pyutils._core.warnings import warn
from pyutils._core.wrappers import match_names
from pyutils.ema._format import AverageFormat, overwrite
from pyutils.ema._model_tensors import ModelTensors, find_ties, is_derived, some
from pyutils.ema._schedule import DeviceDecays
from pyutils.ema._step_hooks import StepHooks
from pyutils.ops.ema import Decays, Tensors, UpdatePlan, update_checked

Shadow = dict[str, Tensor]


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
        self._include = include or include_all
        self._buffers = buffers
        self._format = average_format
        self._tensors = ModelTensors(model)
        self._names: tuple[str, ...] = ()
        self._tied_to: dict[str, str] = {}
        self._index()

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_plan", "_device_decays")}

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

    def _warn_if_applied(self) -> None:
        if self.backup is not None:
            warn(
                "state_dict() was called while the average is applied. The model now holds the "
                "average too, so a checkpoint of the two lacks the trained weights: save after "
                "restoring them, or with a Checkpointer",
            )

    def _average(self, decays: Decays) -> None:
        if (skipped := self._skipped) is not None:
            if not isinstance(decays, Tensor):
                decays = self._on_device(decays, skipped.device)
            # A decay of 1 moves nothing.
            decays.clamp_(min=skipped.to(decays.device)).clamp_(max=1)
        may_plan = not torch.compiler.is_compiling()
        # Resharding takes longer than updating, so it waits for a sign that it is needed.
        if may_plan and (self._try_plan(decays) or self._retry_resharded(decays)):
            return
        averages, weights = self._pair_up(tuple(self._aligned_weights().values()))
        update_checked(averages, weights, decays, self._decay_indices)
        if torch_compat.is_eager():
            self._plan = UpdatePlan(averages, weights, self._decay_indices)

    def _try_plan(self, decays: Decays) -> bool:
        if self._plan is None or (weights := self._follow()) is None:
            return False
        return self._plan.try_update(*self._pair_up(weights), decays)

    def _retry_resharded(self, decays: Decays) -> bool:
        return self._tensors.reshard() and self._try_plan(decays)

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

    def _load(self, saved: Sequence[Mapping[str, Tensor]], strict: bool) -> IncompatibleKeys:
        """Copy in a saved shadow for each of ours, or raise and change nothing."""
        weights = self._aligned_weights()
        # The saved run may have unfrozen layers that this one has not got to yet.
        candidates = {**self._frozen(), **weights}
        matches = match_names(saved[0], candidates)
        missing = [name for name in weights if name not in matches]
        unexpected = sorted(saved[0].keys() - matches.values())
        if (missing or unexpected) and (strict or not matches):
            raise ValueError(
                f"the saved average does not fit this EMA: it lacks {some(missing)}, "
                f"and has in excess {some(unexpected)}"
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
        return IncompatibleKeys(missing, unexpected)

    def _model_state(self, tracked: Mapping[str, Tensor]) -> dict[str, Any]:
        """The bare model's state dict, in which the ``tracked`` weights can be told by identity."""
        state = self._tensors.state()
        shown = {id(value) for value in state.values() if isinstance(value, Tensor)}
        hidden = [name for name, weight in tracked.items() if id(weight) not in shown]
        if hidden and shown.difference(map(id, self._tensors.everything().values())):
            raise RuntimeError(
                f"the model's state_dict() holds other tensors in place of {some(hidden)}, so "
                "their averages have no place in it: call it while the average is applied instead"
            )
        return state

    def _follow(self) -> Tensors | None:
        """The model's tensor for each name in a shadow, or None if it is time to `_index`."""
        if tuple(self._shadows[0]) != self._names or self._has_newcomers():
            return None
        return self._route.follow()

    def _has_newcomers(self) -> bool:
        """Whether a frozen parameter has thawed, or tied ones have come apart."""
        frozen, tied = self._frozen_route.follow(), self._tied_route.follow()
        if frozen is None or tied is None:
            return True
        if tied and any(map(operator.is_not, tied[::2], tied[1::2])):
            return True
        return bool(frozen) and any(
            weight is not None and weight.requires_grad for weight in frozen
        )

    def _frozen(self) -> dict[str, Tensor]:
        parameters, tracked = self._tensors.parameters().items(), self._shadows[0]
        return {n: p for n, p in parameters if n not in tracked and self._include(n)}

    def _index(self) -> None:
        """Match the shadows, which callers may have replaced, to the model as it is now."""
        available = self._tensors.everything()
        matches = match_names(self._shadows[0], available)
        if unknown := sorted(self._shadows[0].keys() - matches.values()):
            raise RuntimeError(f"the model has no {some(unknown)}, which the EMA tracks")
        if lost := [name for name in self._names if name in available and name not in matches]:
            advice = "give a partial state to a new EMA's load_state_dict(state, strict=False)"
            raise RuntimeError(f"shadow has lost {some(lost)}; {advice}")

        buffers = self._tensors.buffers()
        wanted = [name for name, p in self._tensors.parameters().items() if p.requires_grad]
        wanted += buffers if self._buffers != "ignore" else ()
        newcomers = [name for name in wanted if name not in matches and self._include(name)]
        shadows = [{name: old[found] for name, found in matches.items()} for old in self._shadows]
        for shadow in shadows:
            for name in newcomers:
                shadow[name] = self._format.new_average(available[name], name)
                if (partner := self._tied_to.get(name)) in shadow:
                    overwrite(({name: shadow[name]}, {name: shadow[partner]}))

        self._shadows, self._names, self._plan = shadows, tuple(shadows[0]), None
        copied = {n for n in buffers if self._buffers == "copy" or is_derived(n, available)}
        count = len(shadows)
        self._decay_indices = [
            count if name in copied else k for name in self._names for k in range(count)
        ]
        self._route = self._tensors.route_to(self._names)
        self._frozen_route = self._tensors.route_to(self._frozen())
        self._tied_to = find_ties(available)
        self._tied_route = self._tensors.route_to(chain.from_iterable(self._tied_to.items()))

    def _aligned_weights(self) -> dict[str, Tensor]:
        """The model's tensors by name, after fitting each average to any move or cast."""
        self._tensors.reshard()
        found = self._follow()
        was_sharded = list(map(is_dtensor, self._shadows[0].values()))
        if found is None or list(map(is_dtensor, found)) != was_sharded:
            self._index()
            found = self._route.follow()
            assert found is not None
        weights = dict(zip(self._names, found, strict=True))
        for name, weight in weights.items():
            if weight is None:
                raise RuntimeError(f"the model's {name!r}, which the EMA tracks, is now None")
            for shadow in self._shadows:
                if (fitted := self._format.fit(shadow[name], weight, name)) is not shadow[name]:
                    shadow[name] = fitted
        return weights


def include_all(name: str) -> bool:
    return True
