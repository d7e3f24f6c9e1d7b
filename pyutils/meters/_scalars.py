"""Arithmetic on values that are Python numbers, or tensors that have not been read yet.

Reading a device tensor blocks until the device has caught up, so the meters compute with it where
it is. Nothing here works in place: a tensor made in inference mode would refuse that later.
"""

import numbers
from typing import Any

import numpy as np
import torch

from pyutils._core.sharding import full_tensor
from pyutils._core.types import FloatOrTensor


def as_scalar(name: str, value: Any) -> FloatOrTensor:
    """Return a Python number, or a detached 0-d view if ``value`` is on a device."""
    kind = type(value)
    if kind is float or kind is int:
        return value
    if kind is torch.Tensor or isinstance(value, torch.Tensor):
        if value.numel() != 1:
            raise ValueError(f"{name} must be a single number, got shape {tuple(value.shape)}")
        if kind is not torch.Tensor:
            value = full_tensor(value)  # Now, because often only one rank asks for it later.
        if not value.is_complex():
            return value.item() if value.is_cpu else value.detach().reshape(())
    elif isinstance(value, (np.ndarray, np.bool_)):
        if value.size != 1:
            raise ValueError(f"{name} must be a single number, got shape {value.shape}")
        return as_scalar(name, value.item())
    elif isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise TypeError(f"{name} must be a real number, got {value!r}")


def read(value: FloatOrTensor) -> float:
    """Return a Python number, waiting for the device if need be."""
    return value.item() if isinstance(value, torch.Tensor) else value


def snapshot(value: Any) -> Any:
    """Return a copy that later writes to ``value`` cannot change, and that holds no graph."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def to_double(value: FloatOrTensor) -> FloatOrTensor:
    """Return a copy in the widest float that its device has."""
    if isinstance(value, torch.Tensor):
        return value.to(torch.float32 if value.is_mps else torch.float64, copy=True)
    return float(value)


def weigh(value: Any, n: Any) -> Any:
    """Return ``value * n``, which is 0 for a weight of 0 even if ``value`` is NaN."""
    if isinstance(n, torch.Tensor):
        return torch.where(n != 0, value * n, 0)
    if isinstance(n, np.ndarray):
        return np.where(n != 0, value, 0) * n
    return value * n if n else 0


def add(total: Any, term: Any) -> Any:
    """Return ``total + term``, following ``term`` to its device."""
    if isinstance(total, torch.Tensor) and isinstance(term, torch.Tensor) and not term.is_cpu:
        total = total.to(term.device)
    return total + term
