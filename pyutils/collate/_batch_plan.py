"""Groups an epoch's samples into batches under a token budget, and deals them out to ranks."""

import heapq
import math
from typing import NamedTuple

import numpy as np

from pyutils.ops import columns

# About how many batches a window fills. A larger one wastes fewer tokens, and mixes less.
_WINDOW_FOR_PADDING, _WINDOW_FOR_PACKING = 128, 512


class Plan(NamedTuple):
    """Batch ``i`` is ``order[bounds[i] : bounds[i + 1]]``."""

    order: np.ndarray
    bounds: np.ndarray

    @property
    def batches(self) -> int:
        return len(self.bounds) - 1

    def select(self, batches: np.ndarray) -> "Plan":
        """These batches, in this order."""
        starts = self.bounds[batches]
        sizes = self.bounds[batches + 1] - starts
        bounds = _bounds_of(sizes)
        places = np.repeat(starts - bounds[:-1], sizes)
        places += np.arange(len(places))
        return Plan(self.order[places], bounds)

    def after(self, samples: int) -> "Plan":
        """What is left once the first ``samples`` are gone."""
        later = self.bounds[self.bounds > samples] - samples
        return Plan(self.order[samples:], np.concatenate([[0], later]))

    def fill_to_multiple(self, multiple: int) -> "Plan":
        """Halve the largest batches until their number is a multiple, and repeat samples last.

        The samples keep their order, so a position in it means the same at any world size.
        """
        missing = -self.batches % multiple
        if not missing:
            return self
        sizes = np.diff(self.bounds)
        largest = np.argsort(-sizes, kind="stable")[:missing]
        heap = sorted(zip((-sizes[largest]).tolist(), self.bounds[largest].tolist(), strict=True))
        cuts: list[int] = []
        while len(cuts) < missing and heap[0][0] < -1:
            negated_size, start = heapq.heappop(heap)
            half = -negated_size // 2
            cuts.append(start + half)
            heapq.heappush(heap, (-half, start))
            heapq.heappush(heap, (negated_size + half, start + half))
        repeats = np.arange(missing - len(cuts))
        bounds = np.concatenate(
            [self.bounds, np.array(cuts, np.int64), len(self.order) + repeats + 1]
        )
        order = np.concatenate([self.order, self.order[repeats % len(self.order)]])
        return Plan(order, np.sort(bounds))


def make_plan(
    lengths: np.ndarray, max_tokens: int, max_samples: int, pack: bool, seed: list[int] | None
) -> Plan:
    """Batches of positive ``lengths``. With no seed, nothing is shuffled."""
    # Unlike Generator's, this stream is the same in every NumPy, so a checkpoint outlives upgrades.
    random = None if seed is None else np.random.RandomState(seed)
    order = np.arange(len(lengths)) if random is None else random.permutation(len(lengths))
    fewest_batches = max(lengths.sum(dtype=np.float64) / max_tokens, len(lengths) / max_samples)
    windows = math.ceil(fewest_batches / (_WINDOW_FOR_PACKING if pack else _WINDOW_FOR_PADDING))
    if random is not None and fewest_batches >= 8:
        windows = max(windows, 2)  # one would give the same batches in every epoch
    direct = pack and columns.is_direct()

    sizes = []
    for window in np.array_split(order, windows):  # these are views, sorted in place
        own = lengths[window]
        longest_first = _stable_argsort(own.max() - own)
        own = own[longest_first].astype(np.int64)
        if pack:
            bins = columns.best_fit(own, max_tokens, max_samples, direct)
            window[:] = window[longest_first[_stable_argsort(bins)]]
            sizes.append(np.bincount(bins))
        else:
            window[:] = window[longest_first]
            sizes.append(_sizes_when_padded(own, max_tokens, max_samples))
    plan = Plan(order, _bounds_of(np.concatenate(sizes)))
    return plan if random is None else plan.select(random.permutation(plan.batches))


def _sizes_when_padded(descending: np.ndarray, max_tokens: int, max_samples: int) -> np.ndarray:
    sizes, start, count = [], 0, len(descending)
    while start < count:
        sizes.append(min(max_tokens // descending.item(start), max_samples, count - start))
        start += sizes[-1]
    return np.array(sizes)


def _stable_argsort(keys: np.ndarray) -> np.ndarray:
    # NumPy sorts keys of up to 16 bits by radix, which is several times faster.
    return np.argsort(keys.astype(np.min_scalar_type(keys.max()), copy=False), kind="stable")


def _bounds_of(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes)])
