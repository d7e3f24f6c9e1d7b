"""Outputs that a DataLoader worker hands over with one file descriptor for each dtype."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyutils._core import torch_compat
from pyutils.ops import columns

# As torch's allocator aligns, so that a field is as fast to read as a tensor of its own.
_ALIGNMENT = 64

Writer = Callable[[Tensor], object]


class _Slot(NamedTuple):
    tensor: Tensor
    offset: int
    shape: tuple[int, ...]
    write: Writer


class SharedBatch:
    """Hands out tensors that get their memory and values in ``finish``, once sizes are known."""

    def __init__(self) -> None:
        # One buffer would do for all, but torch.save refuses a storage that has two dtypes.
        self._slots: dict[torch.dtype, list[_Slot]] = {}
        self._bytes: dict[torch.dtype, int] = {}

    def add(self, shape: tuple[int, ...], dtype: torch.dtype, write: Writer) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size == 0:  # cannot be mapped
            return torch.empty(shape, dtype=dtype, device="cpu")
        start = -(-self._bytes.get(dtype, 0) // _ALIGNMENT) * _ALIGNMENT
        self._bytes[dtype] = start + size
        tensor = torch.empty(0, dtype=dtype, device="cpu")
        slot = _Slot(tensor, start // dtype.itemsize, shape, write)
        self._slots.setdefault(dtype, []).append(slot)
        return tensor

    def finish(self, direct: bool) -> None:
        for dtype, slots in self._slots.items():
            storage = torch_compat.new_shared_storage(self._bytes[dtype])
            if direct:
                columns.map_pages(storage)
            for tensor, offset, shape, write in slots:
                write(tensor.set_(storage, offset, shape))  # type: ignore[call-overload]
