"""An exponential moving average of a model's weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pyutils._core.checks import check_choice, check_int, check_number
from pyutils._core.sharding import full_tensor, is_dtensor, local_shards
from pyutils._core.warnings import warn
from pyutils._core.wrappers import match_names
from pyutils.ema._format import AverageFormat, overwrite
from pyutils.ema._model_tensors import ModelTensors, some
from pyutils.ema._schedule import default_warmup, warmup_length
from pyutils.ema._sources import read_average
from pyutils.ema._tracker import IncompatibleKeys, Shadow, Tracker
from pyutils.ops.ema import Decays, check_decay


class EMA(Tracker):
    """Keeps ``shadow``, a moving average of the trainable parameters of ``model``.

    Args:
        model: Held weakly. It may be moved, cast or reloaded afterwards.
        decay: The share of the old average that each update keeps.
        warmup: Whether update ``n`` caps the decay at ``(1 + n) / (10 + n)``, or a function from
            ``n`` to a cap of your own.
        start_step: The number of updates that only copy the weights. ``n`` counts from then on.
        every: Average on every k-th update only, with the decay to the power k.
        buffers: ``"ignore"``, ``"copy"`` or ``"average"``. Integer buffers are never averaged.
        include: Tracks only the names for which this returns true.
        dtype: Of the average. By default each weight's own, but at least float32.
        device: Of the average. By default each weight's own.
    """

    _last_decay: float | Tensor | None = None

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
        self.decay = decay
        self.shadow: Shadow = {}
        self._warmup = default_warmup if warmup is True else warmup
        self._start_step = check_int("start_step", start_step, 0)
        self._every = check_int("every", every, 1)
        super().__init__(model, 1, include, buffers, AverageFormat(dtype, device))

    @property
    def _shadows(self) -> list[Shadow]:
        return [self.shadow]

    @_shadows.setter
    def _shadows(self, shadows: list[Shadow]) -> None:
        (self.shadow,) = shadows

    def update(self) -> None:
        """Move the average towards the weights. Call it after each optimizer step."""
        self._check_not_applied()
        decays = self._decays_for(self.num_updates + 1 - self._start_step)
        if decays is not None:
            self._average(decays)
            self._last_decay = decays[0]
        self.num_updates += 1

    @property
    def current_decay(self) -> float | Tensor | None:
        """The decay of the last update that moved the average, or None if none has yet.

        It is a tensor if ``decay`` is one on a device.
        """
        decay = self._last_decay
        if decay is None:  # The schedule tells what a loaded state last used.
            n = self.num_updates - self._start_step
            n = n - n % self._every if n > 0 else n
            decays = self._decays_for(n) if n + self._start_step > 0 else None
            decay = None if decays is None else decays[0]
        return decay.clone() if isinstance(decay, Tensor) else decay

    def apply(self) -> None:
        """Put the average into the model, keeping its own weights for ``restore``."""
        self._apply(0)

    def restore(self) -> None:
        """Give the model back the weights that it had before ``apply``."""
        self._restore()

    def __enter__(self) -> "EMA":
        self.apply()
        return self

    def __exit__(self, *exception: object) -> None:
        self.restore()

    def copy_to(self, model: nn.Module) -> None:
        """Write the average, for good, into any model that has these names."""
        target = ModelTensors(model)
        weights = target.find(self.shadow)
        overwrite((weights, self.shadow))
        torch.autograd.graph.increment_version(weights.values())
        if left := self._left_different(target, weights):
            warn(
                f"copy_to did not write {some(left)}, which the EMA does not track, so this model "
                "is not the averaged one. Load ema.model_state_dict() into it instead",
            )

    def model_state_dict(self) -> dict[str, Tensor]:
        """A copy of the bare model's state dict, with the averages in place of the weights.

        Under FSDP2 every rank must call it, and gets whole tensors on the CPU.
        """
        weights = self._aligned_weights()
        averages = {id(weight): self.shadow[name] for name, weight in weights.items()}
        state = self._model_state(weights)
        gather = any(map(is_dtensor, state.values()))
        copies: dict[int, Tensor] = {}
        for value in state.values():
            if isinstance(value, Tensor) and id(value) not in copies:
                source = averages.get(id(value), value).detach()
                if is_dtensor(source):  # An offloaded shard must go back to be gathered.
                    source = full_tensor(source.to(value.device))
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
        count = self._warmup_end() if count is None else check_int("num_updates", count, 0)
        state = self._model_state(targets)
        matches = match_names(saved, state)
        # By identity, since a file may hold a tied weight under any one of its names.
        found = {id(state[name]): saved[key] for name, key in matches.items()}
        if missing := [name for name, weight in targets.items() if id(weight) not in found]:
            raise ValueError(f"the weights lack {some(missing)}; they have {some(saved)}")
        if unexpected := sorted(saved.keys() - matches.values()):
            warn(f"the model has no {some(unexpected)}: not loaded")
        overwrite((self.shadow, {name: found[id(weight)] for name, weight in targets.items()}))
        self.num_updates, self._last_decay = count, None

    def state_dict(self) -> dict[str, Any]:
        """Like a module's state dict, this shares its tensors with the object."""
        self._warn_if_applied()
        decay = self.decay if isinstance(self.decay, Tensor) else float(self.decay)
        return {"decay": decay, "shadow": dict(self.shadow), "num_updates": self.num_updates}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copy in a saved state, whichever wrappers it was saved through.

        Without ``strict`` the names need only overlap. A state that is refused changes nothing.
        """
        if absent := [key for key in ("decay", "shadow", "num_updates") if key not in state]:
            raise ValueError(f"this is not an EMA's state: it has no {some(absent)}")
        check_decay(state["decay"])
        num_updates = check_int("num_updates", state["num_updates"], 0)
        result = self._load([state["shadow"]], strict)
        self.num_updates, self._last_decay = num_updates, None
        if isinstance(self.decay, Tensor):
            # A scheduler or a CUDA graph may hold this tensor.
            self.decay.fill_(float(state["decay"]))
        else:
            self.decay = state["decay"]
        return result

    def _decays_for(self, n: int) -> Decays | None:
        """The decays of the averaged tensors and of the copied ones, or None to skip update n."""
        decay = check_decay(self.decay)
        if n <= 0:
            return 0.0, 0.0
        if n % self._every:
            return None
        cap = check_number("the result of warmup", self._warmup(n), 0) if self._warmup else 1.0
        if not isinstance(decay, Tensor):
            return min(decay, cap) ** self._every, 0.0
        decays = self._on_device((decay, 0.0), decay.device)
        if self._warmup:
            decays.clamp_(max=cap)
        return decays.pow_(self._every) if self._every > 1 else decays

    def _warmup_end(self) -> int:
        length = warmup_length(self._warmup, float(self.decay)) if self._warmup else 0
        return self._start_step + length

    def _left_different(self, target: ModelTensors, written: Mapping[str, Tensor]) -> list[str]:
        """The untracked tensors of ``target`` that differ from the followed model's, or may."""
        done = set(map(id, written.values()))
        rest = {name: t for name, t in target.everything().items() if id(t) not in done}
        if not (rest and self._tensors.is_alive):
            return list(rest)
        own = self._tensors.everything()
        matches = match_names(own, rest)
        return [name for name, found in matches.items() if not _is_same(rest[name], own[found])]


def _is_same(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    if any(
        t.is_meta or t.layout != torch.strided or nn.parameter.is_lazy(t) for t in (first, second)
    ):
        return False
    first, second = local_shards(first.detach(), second.detach())
    return torch.equal(first, second.to(first))
