"""Which dtypes can hold a value, and a padding value's exact form in each."""

import math

import numpy as np
import torch
from torch import Tensor

from pyutils._core.checks import INT64_MAX

Number = int | float | complex


def as_number(value: object, option: str) -> Number:
    if isinstance(value, (Tensor, np.ndarray, np.generic)) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, (int, float, complex)):
        raise TypeError(f"{option} must be a number, got {value!r}")
    return value


def fill_tensor(value: Number, dtype: torch.dtype) -> Tensor | None:
    """``value`` as a 0-d CPU tensor, or None if that would do more than round a float."""
    if dtype.is_complex:
        if not (_in_range(value.real, dtype) and _in_range(value.imag, dtype)):
            return None
        return torch.full((), complex(value), dtype=dtype, device="cpu")
    if isinstance(value, complex):
        return fill_tensor(value.real, dtype) if value.imag == 0 else None
    if isinstance(value, int) and value == 0:
        return torch.zeros((), dtype=dtype, device="cpu")  # also for dtypes that have no range
    if not _in_range(value, dtype):
        return None
    exact = float(value) if dtype.is_floating_point else int(value)
    return torch.full((), exact, dtype=dtype, device="cpu")


def _in_range(value: float, dtype: torch.dtype) -> bool:
    if dtype == torch.bool:
        return value == 0 or value == 1
    if not (dtype.is_floating_point or dtype.is_complex):
        limits = torch.iinfo(dtype)
        return limits.min <= value <= limits.max and value == int(value)
    if abs(value) == math.inf:
        return "fn" not in str(dtype)  # the 8-bit formats that are finite say so in their names
    return not abs(value) > torch.finfo(dtype).max


def find_unrepresentable(tensor: Tensor, dtype: torch.dtype) -> Number | None:
    """A value that a cast to ``dtype`` would change by more than rounding a float, if any."""
    values = tensor.detach()
    if values.is_complex():
        values = values.to(torch.complex128).resolve_conj()
        if not dtype.is_complex and values.imag.any():
            return values[values.imag != 0][0].item()
        values = torch.view_as_real(values)
    if dtype.is_floating_point or dtype.is_complex:
        wide = values.double()
        wrong = wide.abs() > torch.finfo(dtype).max
        if _in_range(math.inf, dtype):
            wrong &= wide.isfinite()
    else:
        limits = None if dtype == torch.bool else torch.iinfo(dtype)
        low, high = (0, 1) if limits is None else (limits.min, limits.max)
        if values.is_floating_point():
            wide = values.double()
            wrong = (wide < float(low)) | (wide >= float(high + 1)) | (wide != wide.trunc())
        else:
            wide = values.long()  # in which a uint64 beyond int64 is negative
            low = 0 if values.dtype == torch.uint64 else low
            wrong = (wide < low) | (wide > min(high, INT64_MAX))
    return values.flatten()[int(wrong.flatten().byte().argmax())].item() if wrong.any() else None


class Padding(dict[torch.dtype, bytes | None]):
    """A padding value, and its bytes in each dtype asked for; None where it does not fit."""

    def __init__(self, value: Number) -> None:
        self.value = value

    def __missing__(self, dtype: torch.dtype) -> bytes | None:
        fill = fill_tensor(self.value, dtype)
        self[dtype] = None if fill is None else bytes(fill.view(1).view(torch.uint8).tolist())
        return self[dtype]


ZERO = Padding(0)
