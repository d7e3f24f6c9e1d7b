"""Losses and metrics under gradient accumulation."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pyutils._core.checks import check_number
from pyutils._core.types import FloatOrTensor
from pyutils.meters._scalars import add, as_scalar, read, to_double


@dataclasses.dataclass
class _Series:
    """One metric: its micro-batches in the open step, and the steps that have closed."""

    open_total: FloatOrTensor = 0.0
    open_count: int = 0
    smoothed: FloatOrTensor = 0.0
    total: FloatOrTensor = 0.0
    steps: int = 0

    def record(self, value: FloatOrTensor) -> None:
        self.open_total = add(self.open_total, value) if self.open_count else value
        self.open_count += 1

    def close_step(self, smoothing: float) -> FloatOrTensor:
        mean = self.open_total / self.open_count
        if self.steps:
            self.smoothed = add(smoothing * self.smoothed, (1 - smoothing) * mean)
        else:
            self.smoothed = mean
        self.total = add(self.total, mean)
        self.steps += 1
        self.open_total, self.open_count = 0.0, 0
        return mean

    def state(self) -> dict[str, Any]:
        return {name: read(value) for name, value in vars(self).items()}


class MetricsAccumulator:
    """Averages micro-batches into steps, then smooths and averages the steps.

    A metric counts only in the micro-batches and steps that report it. Results are Python floats,
    and device tensors are not read until one is asked for.

    Args:
        smoothing: The share of the old value that `loss` and `metrics` keep at each step.

    Example:
        >>> accumulator = pyutils.MetricsAccumulator()
        >>> accumulator.update(1.0, {"top1": 50}, step=False)
        >>> accumulator.update(3.0, {"top1": 70}, step=False)
        >>> accumulator.step()
        {'top1': 60.0, 'loss': 2.0}
    """

    def __init__(self, smoothing: float = 0.95) -> None:
        self._smoothing = check_number("smoothing", smoothing, 0, 1)
        self._loss = _Series()
        self._metrics: dict[str, _Series] = {}

    def update(
        self, loss: FloatOrTensor, metrics: Mapping[str, FloatOrTensor], step: bool = True
    ) -> None:
        """Record one micro-batch, and end the step unless ``step`` is false."""
        if not isinstance(metrics, Mapping):
            raise TypeError(f"metrics must be a mapping, got {metrics!r}")
        values = {name: as_scalar(f"metrics[{name!r}]", value) for name, value in metrics.items()}
        self._loss.record(to_double(as_scalar("loss", loss)))
        for name, value in values.items():
            self._metrics.setdefault(name, _Series()).record(to_double(value))
        if step:
            self._close_step()

    def step(self) -> dict[str, float]:
        """End the step, and return the means of its micro-batches, ``loss`` among them."""
        return {name: read(mean) for name, mean in self._close_step().items()}

    def loss(self) -> float:
        """Return the smoothed loss."""
        self._require_a_step("loss")
        return read(self._loss.smoothed)

    def metrics(self) -> dict[str, float]:
        """Return the smoothed metrics."""
        self._require_a_step("metrics")
        return {name: read(each.smoothed) for name, each in self._metrics.items() if each.steps}

    def final_loss(self) -> float:
        """Return the mean loss over all steps."""
        self._require_a_step("final_loss")
        return read(self._loss.total) / self._loss.steps

    def final_metrics(self) -> dict[str, float]:
        """Return each metric's mean over the steps that reported it."""
        series = self._metrics.items()
        return {name: read(each.total) / each.steps for name, each in series if each.steps}

    def state_dict(self) -> dict[str, Any]:
        """Return everything, an unfinished step included, as plain Python values."""
        return {
            "smoothing": self._smoothing,
            "loss": self._loss.state(),
            "metrics": {name: each.state() for name, each in self._metrics.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        loss = _Series(**state["loss"])
        metrics = {name: _Series(**each) for name, each in state["metrics"].items()}
        self._smoothing, self._loss, self._metrics = state["smoothing"], loss, metrics

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loss": None, "_metrics": None, "_state": self.state_dict()}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        if "_state" in attributes:  # Version 0.2.0 and earlier pickled each `_Series`.
            self.load_state_dict(vars(self).pop("_state"))

    def _close_step(self) -> dict[str, FloatOrTensor]:
        if not self._loss.open_count:
            raise RuntimeError("step() has nothing to average: call update(..., step=False) first")
        means = {
            name: each.close_step(self._smoothing)
            for name, each in self._metrics.items()
            if each.open_count
        }
        return means | {"loss": self._loss.close_step(self._smoothing)}

    def _require_a_step(self, method: str) -> None:
        if not self._loss.steps:
            raise RuntimeError(f"{method}() needs a finished step, and there has been none")
