"""The weighted mean of everything seen."""

import numbers
from typing import Any

import numpy as np
import torch

from pyutils.meters._scalars import add, snapshot, to_double, weigh


class AverageMeter:
    """Tracks the last value ``val``, and the weighted ``sum``, ``count`` and ``avg`` of all.

    Tensors stay tensors, of any shape and on their own device, and are never read. They are summed
    in float64, where the device has it.

    Example:
        >>> losses = pyutils.AverageMeter()
        >>> losses.update(2.0)
        >>> losses.update(6.0, n=3)
        >>> losses.val, losses.avg, losses.sum, losses.count
        (6.0, 5.0, 20.0, 4)
    """

    val: Any
    avg: Any
    sum: Any
    count: Any

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Set all four attributes to 0."""
        self.val = self.avg = self.sum = self.count = 0

    def update(self, val: Any, n: Any = 1) -> None:
        """Record ``val`` as the mean of ``n`` samples."""
        if type(val) is float and type(n) is int and type(self.count) is int and n > 0:
            self.val, self.sum, self.count = val, self.sum + val * n, self.count + n
            self.avg = self.sum / self.count
            return
        last, n = snapshot(val), _widen("n", snapshot(n))
        total = add(self.sum, weigh(_widen("val", last), n))
        count = add(self.count, n)
        if isinstance(count, torch.Tensor):
            self.avg = torch.where(count != 0, total / count, 0)
        elif isinstance(count, np.ndarray):
            self.avg = total / np.where(count != 0, count, 1)
        elif n and count:
            self.avg = total / count
        if isinstance(last, torch.Tensor) and isinstance(self.avg, torch.Tensor):
            self.avg = self.avg.to(torch.promote_types(last.dtype, torch.float32))
        self.val, self.sum, self.count = last, total, count

    def state_dict(self) -> dict[str, Any]:
        """Return the four attributes, in a form that ``weights_only=True`` loads."""
        return {name: _pack(getattr(self, name)) for name in ("val", "avg", "sum", "count")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.val, self.avg, self.sum, self.count = (
            _unpack(state[name]) for name in ("val", "avg", "sum", "count")
        )


def _widen(name: str, value: Any) -> Any:
    """Convert the types whose sums drift or overflow: float32 does so within one long epoch."""
    if isinstance(value, torch.Tensor):
        if value.is_floating_point():
            return to_double(value)
        return value if value.is_complex() else value.long()
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc":
        least = np.int64 if value.dtype.kind in "biu" else np.float64
        return value.astype(np.promote_types(value.dtype, least))
    if not isinstance(value, numbers.Number):
        raise TypeError(f"{name} must be a number, a tensor or an array, got {value!r}")
    return value


def _pack(value: Any) -> Any:
    if isinstance(value, (np.ndarray, np.generic)):
        return {"numpy": value.tolist(), "dtype": value.dtype.name}
    return snapshot(value)


def _unpack(value: Any) -> Any:
    if isinstance(value, dict):
        return np.array(value["numpy"], dtype=value["dtype"])[()]
    return snapshot(value)
