"""An exponential moving average of a model's weights."""

import bisect
import operator
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys
from torch.utils.hooks import RemovableHandle

from pyutils._core.applied import Applicable
from pyutils._core.checks import check_choice, check_int, check_number
from pyutils._core.sharding import is_sharded, local_shards, whole
from pyutils._core.wrappers import match_names
from pyutils.ema._format import AverageFormat
from pyutils.ema._model_tensors import ModelTensors
from pyutils.ema._sources import read_average
from pyutils.ops.ema import (
    check_decay,
    check_pair,
    try_update,
    update_checked,
)


class EMA(Applicable):
    """Keeps ``shadow``, a moving average of the trainable parameters of ``model``.

    Args:
        model: Held weakly. It may be moved, cast or reloaded afterwards.
        decay: The share of the old average that each update keeps.
        warmup: Whether update ``n`` caps the decay at ``(1 + n) / (10 + n)``, or a function from
            ``n`` to a cap of your own.
        start_step: So many first updates copy the weights, and ``n`` counts from then on.
        every: Average on every k-th update only, with the decay to the power k.
        buffers: ``"ignore"``, ``"copy"`` or ``"average"``. Integer buffers are never averaged.
        include: Tracks only the names for which this returns true.
        dtype: Of the average. By default each weight's own, but at least float32.
        device: Of the average. By default each weight's own.
    """

    def __init__(
        self,
        model: nn.Module,
        decay: float | Tensor = 0.9999,
        *,
        warmup: bool | Callable[[int], float] = True,
        start_step: int = 0,
        every: int = 1,
        buffers: str = "ignore",
        include: Callable[[str], bool] | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        check_decay(decay)
        check_choice("buffers", buffers, ("ignore", "copy", "average"))
        if not (isinstance(warmup, bool) or callable(warmup)):
            raise TypeError(f"warmup must be True, False or a function, got {warmup!r}")
        if not (include is None or callable(include)):
            raise TypeError(f"include must be a function of a name, got {include!r}")
        self.decay = decay
        self.num_updates = 0
        self.shadow: dict[str, Tensor] = {}
        self.backup: dict[str, Tensor] | None = None

        self._warmup = _default_warmup if warmup is True else warmup
        self._start_step = check_int("start_step", start_step, 0)
        self._every = check_int("every", every, 1)
        self._buffers = buffers
        self._include = include or _include_all
        self._format = AverageFormat(dtype, device)
        self._tensors = ModelTensors(model)
        self._names: tuple[str, ...] = ()
        self._tied_to: dict[str, str] = {}
        self._index()

    def update(self) -> None:
        """Move the average towards the weights. Call it after each optimizer step."""
        if self.backup is not None:
            raise RuntimeError("cannot update while the average is applied: call restore() first")
        decay = self._decay_for(self.num_updates + 1 - self._start_step)
        if decay is not None:
            self._update(decay)
        self.num_updates += 1

    def attach(self, optimizer: torch.optim.Optimizer) -> RemovableHandle:
        """Update after each step of ``optimizer``, until the handle's ``remove()`` is called."""
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizer must be a torch optimizer, got {type(optimizer).__name__}")
        return optimizer.register_step_post_hook(lambda *_: self.update())

    def apply(self) -> None:
        """Put the average into the model, keeping its own weights for ``restore``."""
        if self.backup is not None:
            raise RuntimeError("the average is already applied: call restore() first")
        weights = self._aligned_weights()
        self.backup = {
            name: weight.detach().to(self.shadow[name].device, copy=True)
            for name, weight in weights.items()
        }
        _overwrite(weights, self.shadow)

    def restore(self) -> None:
        """Give the model back the weights that it had before ``apply``."""
        if self.backup is None:
            raise RuntimeError("nothing to restore: the average is not applied")
        _overwrite(_find_all(self.backup, self._tensors), self.backup)
        self.backup = None

    @contextmanager
    def _lifted(self) -> Iterator[None]:
        if self.backup is None:
            yield
            return
        self.restore()
        try:
            yield
        finally:
            self.apply()

    def __enter__(self) -> "EMA":
        self.apply()
        return self

    def __exit__(self, *exception: object) -> None:
        self.restore()

    def copy_to(self, model: nn.Module) -> None:
        """Write the average, for good, into any model that has these names."""
        weights = _find_all(self.shadow, ModelTensors(model))
        _overwrite(weights, self.shadow)
        torch.autograd.graph.increment_version(weights.values())

    def model_state_dict(self) -> dict[str, Tensor]:
        """A copy of the bare model's state dict, with the averages in place of the weights.

        Under FSDP2 every rank must call it, and gets whole tensors on the CPU.
        """
        averages = {id(w): self.shadow[name] for name, w in self._aligned_weights().items()}
        state = self._tensors.state()
        gather = any(map(is_sharded, state.values()))
        copies: dict[int, Tensor] = {}
        for value in state.values():
            if isinstance(value, Tensor) and id(value) not in copies:
                source = whole(averages.get(id(value), value).detach())
                device = "cpu" if gather else value.device
                copies[id(value)] = source.to(device, value.dtype, copy=True)
        return {name: copies.get(id(value), value) for name, value in state.items()}

    def load_average(
        self, weights: Mapping[str, Any] | nn.Module, *, num_updates: int | None = None
    ) -> None:
        """Start from a model's state dict, or timm's, ``AveragedModel``'s or diffusers' average.

        ``num_updates`` defaults to the source's count. With neither, the warm-up counts as over.
        """
        targets = self._aligned_weights()
        saved, count = read_average(weights, self._tensors.parameters())
        count = count if num_updates is None else num_updates
        count = self._warmup_length() if count is None else check_int("num_updates", count, 0)
        state = self._tensors.state()
        matches = match_names(saved, state)
        # By identity, since a file may hold a tied weight under any one of its names.
        found = {id(state[name]): saved[key] for name, key in matches.items()}
        if missing := [name for name, weight in targets.items() if id(weight) not in found]:
            raise ValueError(f"the weights lack {_some(missing)}; they have {_some(saved)}")
        if unexpected := sorted(saved.keys() - matches.values()):
            warnings.warn(f"the model has no {_some(unexpected)}: not loaded", stacklevel=2)
        _overwrite(self.shadow, {name: found[id(weight)] for name, weight in targets.items()})
        self.num_updates = count

    def _warmup_length(self) -> int:
        warmup, decay = self._warmup, float(self.decay)
        if not warmup:
            return self._start_step
        end = 1
        while end < 2**32 and warmup(end) < decay:
            end *= 2
        return self._start_step + bisect.bisect_left(range(1, end), decay, key=warmup)

    def state_dict(self) -> dict[str, Any]:
        """Like a module's state dict, this shares its tensors with the object."""
        decay = self.decay if isinstance(self.decay, Tensor) else float(self.decay)
        return {"decay": decay, "shadow": dict(self.shadow), "num_updates": self.num_updates}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> _IncompatibleKeys:
        """Copy in a saved state, whichever wrappers it was saved through.

        Without ``strict`` the names need only overlap. A state that is refused changes nothing.
        """
        if absent := [key for key in ("decay", "shadow", "num_updates") if key not in state]:
            raise ValueError(f"this is not an EMA's state: it has no {_some(absent)}")
        check_decay(state["decay"])
        num_updates = check_int("num_updates", state["num_updates"], 0)
        saved = state["shadow"]
        weights = self._aligned_weights()
        # The saved run may have unfrozen layers that this one has not got to yet.
        candidates = {**self._frozen(), **weights}
        matches = match_names(saved, candidates)
        missing = [name for name in weights if name not in matches]
        unexpected = sorted(saved.keys() - matches.values())
        if (missing or unexpected) and (strict or not matches):
            raise ValueError(
                f"the saved average does not fit this EMA: it lacks {_some(missing)}, "
                f"and has in excess {_some(unexpected)}"
            )
        averages = {}
        for name in matches:
            weight = candidates[name]
            if weight.is_meta:  # its values are yet to be loaded, so the saved ones wait on the CPU
                weight = torch.empty_like(weight, device="cpu")
            is_new = name not in weights or self.shadow[name].is_meta
            averages[name] = self._format.new_average(weight, name) if is_new else self.shadow[name]
        _overwrite(averages, {name: saved[found] for name, found in matches.items()})
        self.shadow.update(averages)
        self.num_updates = num_updates
        if isinstance(self.decay, Tensor):
            # A scheduler or a CUDA graph may hold this tensor.
            self.decay.fill_(float(state["decay"]))
        else:
            self.decay = state["decay"]
        return _IncompatibleKeys(missing, unexpected)

    def _decay_for(self, n: int) -> float | Tensor | None:
        decay = check_decay(self.decay)
        if n <= 0:
            return 0.0
        if n % self._every:
            return None
        if self._warmup:
            cap = check_number("the result of warmup", self._warmup(n), 0)
            decay = decay.double().clamp(max=cap) if isinstance(decay, Tensor) else min(decay, cap)
        return decay**self._every

    def _update(self, decay: float | Tensor) -> None:
        weights = self._weights()
        averages = tuple(self.shadow.values())
        dtype, device = self._format.dtype, self._format.device
        on_their_device = not device or not averages or averages[0].device == device
        if on_their_device and try_update(
            averages, weights, decay, copy_last=self._copied, enforce_dtype=True, dtype=dtype
        ):
            return
        weights = tuple(self._aligned_weights().values())
        averages = tuple(self.shadow.values())
        split = len(averages) - self._copied
        update_checked(averages[:split], weights[:split], decay)
        update_checked(averages[split:], weights[split:], 0.0)

    def _weights(self) -> tuple[Tensor, ...]:
        """The model's tensor for each entry of ``shadow``, in its order."""
        self._tensors.reshard()
        weights = self._route.follow()
        if weights is None or tuple(self.shadow) != self._names or self._has_newcomers():
            self._index()
            weights = self._route.follow()
            assert weights is not None
        return weights

    def _has_newcomers(self) -> bool:
        """Whether a frozen parameter has thawed, or tied ones have come apart."""
        frozen, tied = self._frozen_route.follow(), self._tied_route.follow()
        if frozen is None or tied is None or any(map(operator.is_not, tied[::2], tied[1::2])):
            return True
        return any(weight is not None and weight.requires_grad for weight in frozen)

    def _frozen(self) -> dict[str, Tensor]:
        parameters = self._tensors.parameters().items()
        return {n: p for n, p in parameters if n not in self.shadow and self._include(n)}

    def _index(self) -> None:
        """Match ``shadow``, which callers may have replaced, to the model as it is now."""
        available = self._tensors.everything()
        matches = match_names(self.shadow, available)
        if unknown := sorted(self.shadow.keys() - matches.values()):
            raise RuntimeError(f"the model has no {_some(unknown)}, which the EMA tracks")
        if lost := [name for name in self._names if name in available and name not in matches]:
            advice = "give a partial state to a new EMA's load_state_dict(state, strict=False)"
            raise RuntimeError(f"shadow has lost {_some(lost)}; {advice}")

        shadow = {name: self.shadow[found] for name, found in matches.items()}
        buffers = self._tensors.buffers()
        wanted = [name for name, p in self._tensors.parameters().items() if p.requires_grad]
        for name in wanted + list(buffers if self._buffers != "ignore" else ()):
            if name not in shadow and self._include(name):
                shadow[name] = self._format.new_average(available[name], name)
                if (partner := self._tied_to.get(name)) in shadow:
                    _overwrite({name: shadow[name]}, {name: shadow[partner]})

        # The kernel takes the copied buffers as the end of its list.
        copied = buffers.keys() & shadow.keys() if self._buffers == "copy" else set()
        self.shadow = {name: shadow[name] for name in sorted(shadow, key=copied.__contains__)}
        self._copied = len(copied)
        self._names = tuple(self.shadow)
        self._route = self._tensors.route_to(self._names)
        self._frozen_route = self._tensors.route_to(self._frozen())
        self._tied_to = _find_ties(available)
        self._tied_route = self._tensors.route_to(chain.from_iterable(self._tied_to.items()))

    def _aligned_weights(self) -> dict[str, Tensor]:
        """The model's tensors by name, after fitting each average to any move or cast."""
        found = self._weights()
        if list(map(is_sharded, found)) != list(map(is_sharded, self.shadow.values())):
            self._index()  # the model may have been sharded since
            found = self._weights()
        weights = dict(zip(self._names, found, strict=True))
        for name, weight in weights.items():
            if weight is None:
                raise RuntimeError(f"the model's {name!r}, which the EMA tracks, is now None")
            average = self.shadow[name]
            if isinstance(average, Tensor) and average.is_meta and not weight.is_meta:
                self.shadow[name] = self._format.new_average(weight, name)
                continue
            check_pair(average, weight, repr(name))
            if not self._format.fits(average, weight):
                moved = self._format.new_average(weight, name)
                _overwrite({name: moved}, {name: average})
                self.shadow[name] = moved
        return weights


def _find_all(names: Collection[str], model: ModelTensors) -> dict[str, Tensor]:
    available = model.everything()
    matches = match_names(available, names)
    if missing := [name for name in names if name not in matches]:
        raise ValueError(f"the model has no {_some(missing)}")
    return {name: available[found] for name, found in matches.items()}


def _find_ties(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Map each further name of a tensor to its first."""
    first: dict[int, str] = {}
    return {n: first[id(t)] for n, t in tensors.items() if first.setdefault(id(t), n) != n}


def _default_warmup(n: int) -> float:
    return (1 + n) / (10 + n)


def _include_all(name: str) -> bool:
    return True


@torch.no_grad()
def _overwrite(destinations: Mapping[str, Tensor], sources: Mapping[str, Tensor]) -> None:
    for name, destination in destinations.items():
        check_pair(destination, sources[name], repr(name))
    for name, destination in destinations.items():
        destination, source = local_shards(destination, sources[name])
        # Through `data`, so that a graph built before `apply` can run backward after `restore`.
        destination.data.copy_(source)
    # Autocast would go on using its casts of the old values.
    torch.clear_autocast_cache()


def _some(names: Iterable[str], most: int = 5) -> str:
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more or "nothing"
