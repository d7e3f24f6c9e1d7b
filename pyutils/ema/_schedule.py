"""Working out decays, on the host or on a device."""

import bisect
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pyutils._core import torch_compat
from pyutils._core.checks import check_number

# The tuple is diffusers' `inv_gamma`, `power` (None for the default curve) and `min_decay`.
Warmup = bool | Callable[[int], float] | tuple[float, float | None, float]


def _usual_cap(n: int) -> float:
    return (1 + n) / (10 + n)


def warmup_cap(warmup: Warmup, n: int) -> float:
    """The largest decay that update ``n`` may use."""
    if isinstance(warmup, bool):
        return _usual_cap(n) if warmup else 1.0
    if callable(warmup):
        return check_number("the result of warmup", warmup(n), 0)
    inv_gamma, power, lowest = warmup
    return max(lowest, _usual_cap(n) if power is None else 1 - (1 + n / inv_gamma) ** -power)


def warmup_length(warmup: Warmup, decay: float) -> int:
    """The number of updates on which ``warmup`` caps ``decay``, or 2 ** 32 - 1 if it never ends."""
    end = 1
    while end < 2**32 and warmup_cap(warmup, end) < decay:
        end *= 2
    return bisect.bisect_left(range(1, end), decay, key=lambda n: warmup_cap(warmup, n))


class DeviceDecays:
    """A vector that is rewritten for each update, which then neither allocates nor waits."""

    def __init__(self) -> None:
        self._vector: Tensor | None = None
        self._slots: Sequence[Tensor] = ()

    def fill(self, decays: Sequence[float | Tensor], device: torch.device) -> Tensor:
        if not torch_compat.is_eager():
            return torch.stack([_new((), device).add(decay) for decay in decays])
        if self._vector is None or self._vector.device != device:
            with torch.inference_mode(False):
                self._vector = _new((len(decays),), device)
                self._slots = self._vector.unbind()
        for slot, decay in zip(self._slots, decays, strict=True):
            if isinstance(decay, Tensor):
                slot.copy_(decay)
            else:
                slot.fill_(decay)
        return self._vector


def _new(shape: tuple[int, ...], device: torch.device) -> Tensor:
    dtype = torch.float32 if device.type == "mps" else torch.float64
    return torch.zeros(shape, dtype=dtype, device=device)
