"""An exponential moving average of a model's weights."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pyutils._core.checks import abbreviate, check_choice, check_int
from pyutils._core.sharding import full_tensor, is_dtensor
from pyutils._core.warnings import warn
from pyutils._core.wrappers import match_names
from pyutils.ema._format import AverageFormat, overwrite
from pyutils.ema._model_tensors import ModelTensors
from pyutils.ema._schedule import Warmup, warmup_cap, warmup_length
from pyutils.ema._sources import read_average
from pyutils.ema._tracker import IncompatibleKeys, Shadow, Tracker
from pyutils.ema._update import check_decay, check_precision
from pyutils.ops.ema import Decays, is_capturing


class EMA(Tracker):
    """Keeps ``shadow``, a moving average of the trainable parameters of ``model``.

    Args:
        model: Held weakly. It may be moved, cast or reloaded afterwards.
        decay: The share of the old average that an update keeps: a number, or a 0-d tensor.
        warmup: Whether update ``n`` caps the decay at ``(1 + n) / (10 + n)``, or a function from
            ``n`` to a cap of your own.
        start_step: The number of updates that only copy the weights. ``n`` counts from then on.
        every: Average on every k-th update only, with the decay to the power k.
        buffers: ``"ignore"``, ``"copy"`` or ``"average"``. Integer buffers are never averaged.
        include: Tracks only the names for which this returns true.
        dtype: Of the average. By default each weight's own, but at least float32.
        device: Of the average. By default each weight's own. With ``"cpu"`` an update waits for
            a copy of the weights, so set ``every`` too.

    Example:
        >>> model = nn.Linear(2, 2)
        >>> ema = pyutils.EMA(model, 0.999)
        >>> ema.update()  # after each optimizer step
        >>> with ema:  # the model holds the average
        ...     prediction = model(torch.ones(2))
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
        self._warmup: Warmup = warmup
        self._start_step = check_int("start_step", start_step, 0)
        self._every = check_int("every", every, 1)
        check_precision(dtype, decay**every)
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
        n = self.num_updates + 1 - self._start_step
        if is_capturing() and not self._is_steady(n):
            raise RuntimeError(
                "a CUDA graph would repeat this update's decay for ever. Capture it with "
                "warmup=False and every=1, after start_step, and schedule a tensor decay yourself"
            )
        if (decays := self._decays_for(n)) is not None:
            if self._format.dtype and isinstance(decays, tuple):
                check_precision(self._format.dtype, decays[0])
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
        """Make ``model``, for good, what ``with ema:`` makes the followed one.

        It gets the averages, and the followed model's other parameters and buffers, by name.
        """
        target = ModelTensors(model)
        weights = target.find(self.shadow)
        averaged = set(map(id, weights.values()))
        rest = {name: t for name, t in target.everything().items() if id(t) not in averaged}
        own = self._tensors.everything() if rest else {}
        found = {
            n: own[key] for n, key in match_names(own, rest).items() if own[key] is not rest[n]
        }
        dense = {name: rest[name] for name in found if rest[name].layout == torch.strided}
        overwrite((weights, self.shadow), (dense, found))
        torch.autograd.graph.increment_version([*weights.values(), *dense.values()])
        with torch.no_grad():
            for name in found.keys() - dense.keys():
                rest[name].copy_(found[name])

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
                source = full_tensor(averages.get(id(value), value).detach())
                device = "cpu" if gather else value.device
                copies[id(value)] = source.to(device, value.dtype, copy=True)
        return {name: copies.get(id(value), value) for name, value in state.items()}

    def load_average(self, weights: Any, *, num_updates: int | None = None) -> None:
        """Start from a model, or the average of timm, torch, diffusers or torch_ema, or its state.

        The decay and the warm-up carry on if the source has them. ``num_updates`` defaults to the
        source's count. With neither, the warm-up counts as over.
        """
        targets = self._aligned_weights()
        saved, count, settings = read_average(weights, self._tensors.parameters())
        schedule = self._read_schedule(settings, count or 0)
        count = count if num_updates is None else check_int("num_updates", num_updates, 0)
        state = self._model_state(targets)
        matches = match_names(saved, state)
        # By identity, since a file may hold a tied weight under any one of its names.
        found = {id(state[name]): saved[key] for name, key in matches.items()}
        if missing := [name for name, weight in targets.items() if id(weight) not in found]:
            raise ValueError(
                f"the weights lack {abbreviate(missing)}; they have {abbreviate(saved)}"
            )
        if unexpected := sorted(saved.keys() - matches.values()):
            warn(f"the model has no {abbreviate(unexpected)}: not loaded")
        overwrite((self.shadow, {name: found[id(weight)] for name, weight in targets.items()}))
        self._set_schedule(*schedule)
        if count is None:
            count = self._start_step + warmup_length(self._warmup, float(self.decay))
        self.num_updates = count

    def state_dict(self) -> dict[str, Any]:
        """The averages, which it shares with this object, and the schedule.

        While the average is applied it has the trained weights too, as ``trained``.
        """
        decay = self.decay if isinstance(self.decay, Tensor) else float(self.decay)
        state: dict[str, Any] = {"decay": decay, "shadow": dict(self.shadow)}
        state["num_updates"] = self.num_updates
        warmup: object = self._warmup
        if callable(warmup):  # It cannot be stored, but its last result can tell it from another.
            warmup = warmup_cap(warmup, max(1, self.num_updates - self._start_step))
        # Defaults are left out, as torch.distributed.checkpoint demands every key from a file.
        state |= {} if warmup is True else {"warmup": warmup}
        state |= {"start_step": self._start_step} if self._start_step else {}
        state |= {"every": self._every} if self._every > 1 else {}
        return state | self._trained_entry()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copy in a saved average and its schedule, whichever wrappers it was saved through.

        Without ``strict`` the names need only overlap. A state that is refused changes nothing.
        """
        if absent := [key for key in ("decay", "shadow", "num_updates") if key not in state]:
            raise ValueError(f"this is not an EMA's state: it has no {abbreviate(absent)}")
        num_updates = check_int("num_updates", state["num_updates"], 0)
        schedule = self._read_schedule(state, num_updates)
        result = self._load([state["shadow"]], state.get("trained"), strict)
        self._set_schedule(*schedule)
        self.num_updates = num_updates
        return result

    def _read_schedule(self, state: Mapping[str, Any], num_updates: int) -> tuple[Any, ...]:
        decay, warmup = state.get("decay", self.decay), state.get("warmup", self._warmup)
        check_decay(decay)
        start_step = check_int("start_step", state.get("start_step", self._start_step), 0)
        every = check_int("every", state.get("every", self._every), 1)
        if isinstance(warmup, float):
            cap, warmup = warmup, self._warmup
            n = max(1, num_updates - start_step)
            if not (callable(warmup) and math.isclose(warmup_cap(warmup, n), cap, rel_tol=1e-6)):
                raise ValueError(
                    "this average was saved with another warmup function. Give EMA that function, "
                    "or take only the weights, with load_average(state['shadow'])"
                )
        return decay, warmup, start_step, every

    def _set_schedule(self, decay: Any, warmup: Warmup, start_step: int, every: int) -> None:
        self._warmup, self._start_step, self._every = warmup, start_step, every
        self._last_decay = self._plan = None
        if not isinstance(self.decay, Tensor):
            self.decay = decay
        elif decay is not self.decay:
            self.decay.fill_(float(decay))  # A scheduler or a CUDA graph may hold this tensor.

    def _is_steady(self, n: int) -> bool:
        """Whether every update from ``n`` on uses ``decay`` as it is."""
        highest = 1.0 if isinstance(self.decay, Tensor) else self.decay
        return n > 0 and self._every == 1 and warmup_cap(self._warmup, n) >= highest

    def _decays_for(self, n: int) -> Decays | None:
        """The decays of the averaged tensors and of the copied ones, or None to skip update n."""
        decay = check_decay(self.decay)
        if n <= 0:
            return 0.0, 0.0
        if n % self._every:
            return None
        cap = warmup_cap(self._warmup, n)
        if not isinstance(decay, Tensor):
            return min(decay, cap) ** self._every, 0.0
        decays = self._on_device((decay, 0.0), decay.device)
        if self._warmup:
            decays.clamp_(max=cap)
        return decays.pow_(self._every) if self._every > 1 else decays
