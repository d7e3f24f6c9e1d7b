"""Collation's direct bindings, and the fallbacks of those that work from lengths alone.

The readers need `is_direct`, and return None for what they do not support.
"""

import bisect
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from pyutils.ops import native

if TYPE_CHECKING:
    from pyutils._C import Column as Column

CPU = torch.device("cpu")


def is_direct(in_worker: bool = False) -> bool:
    """Whether the bindings may be called. Workers leave a warning about it to the main process."""
    is_silent = in_worker and native.cpu_problem is not None and native.backend == "auto"
    return not is_silent and native.choose_path(CPU, op="pad") == native.DIRECT


def try_join(samples: object, layout: Any, fills: Mapping[Any, bytes | None]) -> Tensor | None:
    """Read, allocate and write in one call, for CPU samples that need no gradient."""
    return native._C.try_join(samples, layout, fills)


def read(samples: object, layout: Any) -> "Column | None":
    column = native._C.read_column(samples, layout)
    if column is None or column.device == CPU:
        return column
    return column if native.choose_path(column.device, op="pad") == native.DIRECT else None


def split_dicts(samples: object) -> dict[Hashable, Sequence[Any]] | None:
    return native._C.try_split_dicts(samples)


def map_pages(storage: torch.UntypedStorage) -> None:
    """Map fresh shared memory at once, which is faster than a fault for each page."""
    native._C.map_pages(storage.data_ptr(), storage.nbytes())


def _on_device_of(out: Tensor, values: Sequence[int]) -> Tensor:
    return torch.tensor(values, device="cpu").to(out.device, non_blocking=True)


def write_mask(out: Tensor, lengths: Sequence[int], pad_left: bool, direct: bool) -> None:
    """Fill a ``(batch, width)`` tensor with 1 on values and 0 on padding."""
    if direct and out.is_cpu and native._C.write_mask(out, lengths, pad_left):
        return
    width = out.shape[1]
    steps = torch.arange(width, device=out.device)
    out.copy_((width - 1 - steps if pad_left else steps) < _on_device_of(out, lengths)[:, None])


def mark_sequences(
    lengths: Sequence[int],
    positions: Tensor,
    sequence_ids: Tensor,
    offsets: Tensor,
    labels: Tensor | None,
    ignored: int,
    direct: bool,
) -> None:
    """Describe a packed row in three tensors, and make each sequence's first label ``ignored``."""
    if direct and positions.is_cpu and (labels is None or labels.is_cpu):
        native._C.mark_sequences(lengths, positions, sequence_ids, offsets, labels, ignored)
        return
    total = sum(lengths)
    bounds = _on_device_of(offsets, [0, *itertools.accumulate(lengths)])
    owners = torch.repeat_interleave(bounds.diff(), output_size=total)
    offsets.copy_(bounds)
    sequence_ids.copy_(owners)
    positions.copy_(torch.arange(total, device=bounds.device) - bounds[owners])
    if labels is not None:
        labels.masked_fill_(positions.to(labels.device) == 0, ignored)


def best_fit(lengths: np.ndarray, capacity: int, max_count: int, direct: bool) -> np.ndarray:
    """Put each length in turn into the fullest bin that has room, and return its bin's number."""
    if direct:
        return native._C.best_fit(lengths, capacity, max_count)
    numbers = []
    rooms: list[int] = []  # of the open bins, ascending; among equals the last used comes first
    open_bins: list[int] = []
    counts: list[int] = []
    for length in lengths.tolist():
        index = bisect.bisect_left(rooms, length)
        if index < len(rooms):
            room, number = rooms.pop(index), open_bins.pop(index)
        else:
            room, number = capacity, len(counts)
            counts.append(0)
        numbers.append(number)
        counts[number] += 1
        if room > length and counts[number] < max_count:
            index = bisect.bisect_left(rooms, room - length)
            rooms.insert(index, room - length)
            open_bins.insert(index, number)
    return np.array(numbers, np.int64)
