"""What follows from the lengths of sequences alone: masks, boundaries in a packed row, and bins.

``direct`` says that ``native.choose_path`` gave DIRECT for the CPU.
"""

import bisect
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pyutils.ops import native


def _beside(out: Tensor, values: Sequence[int]) -> Tensor:
    return torch.tensor(values, device="cpu").to(out.device, non_blocking=True)


def write_mask(out: Tensor, lengths: Sequence[int], pad_left: bool, direct: bool) -> None:
    """Fill a ``(batch, width)`` tensor with 1 on real steps and 0 on padding."""
    if direct and out.is_cpu and native._C.write_mask(out, lengths, pad_left):
        return
    width = out.shape[1]
    steps = torch.arange(width, device=out.device)
    out.copy_((width - 1 - steps if pad_left else steps) < _beside(out, lengths)[:, None])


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
    bounds = _beside(offsets, [0, *itertools.accumulate(lengths)])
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
