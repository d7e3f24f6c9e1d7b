"""Outputs that a DataLoader worker hands over with one file descriptor for the whole batch.

Bytes through the queue's pipe would be quicker for a small batch. But a worker that is blocked on
a full pipe never exits once its parent has been killed.
"""

import math
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import reduce_storage

from pyutils._core import torch_compat
from pyutils.ops import columns

# As torch's allocator aligns, so that a field is as fast to read as a tensor of its own.
_ALIGNMENT = 64
# A field under this share of the buffer is copied out on arrival, so that keeping it is cheap.
_SMALL_SHARE = 1 / 8

Writer = Callable[[Tensor], object]


def _send(storage: UntypedStorage) -> Any:
    """Pickle a slice of a batch's buffer as that buffer, which the pickler then sends only once."""
    buffer = getattr(storage, "slice_of", None)
    if buffer is None or not 0 <= (start := storage.data_ptr() - buffer.data_ptr()) < len(buffer):
        return reduce_storage(storage)
    return _receive, (buffer, start, start + len(storage))


def _receive(buffer: Any, start: int, stop: int) -> UntypedStorage:
    storage = buffer[start:stop]
    return storage.clone() if stop - start < _SMALL_SHARE * len(buffer) else storage


class SharedBatch:
    """Hands out tensors that get their memory and values in ``finish``, once sizes are known."""

    def __init__(self) -> None:
        self._slots: list[tuple[Tensor, slice, tuple[int, ...], Writer]] = []
        self._bytes = 0

    def add(self, shape: tuple[int, ...], dtype: torch.dtype, write: Writer) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        tensor = torch.empty(0 if size else shape, dtype=dtype, device="cpu")
        if size:  # an empty tensor cannot be mapped
            start = -(-self._bytes // _ALIGNMENT) * _ALIGNMENT
            self._bytes = start + size
            self._slots.append((tensor, slice(start, self._bytes), shape, write))
        return tensor

    def finish(self, direct: bool) -> None:
        if not self._slots:
            return
        ForkingPickler.register(UntypedStorage, _send)  # in this worker only
        buffer = torch_compat.new_shared_storage(self._bytes)
        if direct:
            columns.map_pages(buffer)
        for tensor, place, shape, write in self._slots:
            storage = buffer[place]  # one of its own, so that saving a field saves no other
            storage.slice_of = buffer
            write(tensor.set_(storage, 0, shape))  # type: ignore[call-overload]
