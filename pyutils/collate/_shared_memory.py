"""Outputs that a DataLoader worker hands over as bytes, or with one file descriptor for all."""

import ctypes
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
# Up to this size, a batch goes through the pipe in less time than a descriptor takes to pass.
_MOST_PIPED_BYTES = 512 << 10

Writer = Callable[[Tensor], object]


def _send(storage: UntypedStorage) -> Any:
    """Pickle a slice of a batch's buffer as that buffer, which the pickler then sends only once."""
    buffer = getattr(storage, "slice_of", None)
    if buffer is None or not 0 <= (start := storage.data_ptr() - buffer.data_ptr()) < len(buffer):
        return reduce_storage(storage)
    if not buffer.is_shared():
        return _from_bytes, (ctypes.string_at(storage.data_ptr(), len(storage)),)
    return _receive, (buffer, start, start + len(storage))


def _from_bytes(data: bytes) -> UntypedStorage:
    return UntypedStorage.from_buffer(data, dtype=torch.uint8)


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
        if self._bytes <= _MOST_PIPED_BYTES:
            buffer = UntypedStorage(self._bytes, device="cpu")
        else:
            buffer = torch_compat.new_shared_storage(self._bytes)
            if direct:
                columns.map_pages(buffer)
        for tensor, place, shape, write in self._slots:
            storage = buffer[place]  # one of its own, so that saving a field saves no other
            storage.slice_of = buffer
            write(tensor.set_(storage, 0, shape))  # type: ignore[call-overload]
