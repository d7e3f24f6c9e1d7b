"""Questions about how a tensor lies in memory."""

import torch
from torch import Tensor

from pyutils._core import torch_compat


def check_strided(name: str, value: object) -> None:
    """Raise unless ``value`` is a tensor whose elements can be read from its storage."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise TypeError(f"{name}: expected a dense tensor, not a sparse, nested or quantized one")
    if torch_compat.is_eager() and outruns_its_storage(value):
        raise ValueError(f"{name}: its storage has been freed or shrunk")


def outruns_its_storage(tensor: Tensor) -> bool:
    """A tensor keeps its shape when its storage is freed, and torch would read on regardless."""
    if type(tensor) not in torch_compat.ORDINARY_TYPES or not (span := tensor.nbytes):
        return False
    if not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        span = (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize
    if offset := int(tensor.storage_offset()):
        span += offset * tensor.itemsize
    return span > tensor.untyped_storage().nbytes()


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two elements may share an address, which makes a write in place ambiguous."""
    if tensor.is_contiguous():
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False
