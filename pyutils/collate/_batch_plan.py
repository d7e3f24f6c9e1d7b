"""Groups an epoch's samples into batches under a token budget, and deals them out to ranks."""

import heapq
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pyutils._core.warnings import warn
from pyutils.ops import columns

# Indices become Python ints for so many batches at a time, which bounds their memory.
_BATCHES_PER_CHUNK = 256

Seed = list[int] | None


class BatchPlan(NamedTuple):
    """Batch ``i`` is ``order[bounds[i] : bounds[i + 1]]``."""

    order: np.ndarray
    bounds: np.ndarray

    @property
    def batches(self) -> int:
        return len(self.bounds) - 1

    def indices(self) -> Iterator[list[int]]:
        for first in range(0, self.batches, _BATCHES_PER_CHUNK):
            bounds = self.bounds[first : first + _BATCHES_PER_CHUNK + 1]
            indices = self.order[bounds[0] : bounds[-1]].tolist()
            yield from [indices[a:b] for a, b in itertools.pairwise((bounds - bounds[0]).tolist())]

    def select(self, batches: np.ndarray) -> "BatchPlan":
        """These batches, in this order."""
        starts = self.bounds[batches]
        sizes = self.bounds[batches + 1] - starts
        bounds = _bounds_of(sizes)
        places = np.repeat(starts - bounds[:-1], sizes)
        places += np.arange(len(places))
        return BatchPlan(self.order[places], bounds)

    def after(self, samples: int) -> "BatchPlan":
        """What is left once the first ``samples`` are gone."""
        later = self.bounds[self.bounds > samples] - samples
        return BatchPlan(self.order[samples:], np.concatenate([[0], later]))

    def fill_to_multiple(self, multiple: int) -> "BatchPlan":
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
        if len(repeats):
            warn(
                f"{len(self.order)} samples are too few to give each rank whole accumulations of "
                f"batches, so the epoch has {len(repeats)} repeats"
            )
        bounds = np.concatenate(
            [self.bounds, np.array(cuts, np.int64), len(self.order) + repeats + 1]
        )
        order = np.concatenate([self.order, self.order[repeats % len(self.order)]])
        return BatchPlan(order, np.sort(bounds))


def make_plan(
    lengths: np.ndarray, budget: int, max_samples: int, pack: bool, seed: Seed, windows: int = 1
) -> BatchPlan:
    """Shuffle, group each window by length, and shuffle the batches. With no seed, only group."""
    # Unlike Generator's, this stream is the same in every NumPy, so a checkpoint outlives upgrades.
    random = None if seed is None else np.random.RandomState(seed)
    order = np.arange(len(lengths)) if random is None else random.permutation(len(lengths))
    direct = pack and columns.is_direct()

    sizes = []
    for window in np.array_split(order, windows):  # these are views, sorted in place
        own = lengths[window]
        ranking = _stable_argsort(own.max() - own) if own.ndim == 1 else _rank_sides(own, budget)
        own = own[ranking].astype(np.int64)
        if pack:
            bins = columns.best_fit(own, budget, max_samples, direct)
            ranking = ranking[_stable_argsort(bins)]
        window[:] = window[ranking]
        sizes.append(np.bincount(bins) if pack else _sizes_when_padded(own, budget, max_samples))
    plan = BatchPlan(order, _bounds_of(np.concatenate(sizes)))
    return plan if random is None else plan.select(random.permutation(plan.batches))


def _rank_sides(lengths: np.ndarray, budget: int) -> np.ndarray:
    """An order in which neighbours are alike on every side: strips by the first, then a zigzag."""
    lengths = lengths.astype(np.int64)
    order = np.argsort(lengths[:, 0], kind="stable")
    tokens = np.cumsum(lengths[order].sum(1))
    strips = ((tokens - 1) / math.sqrt(tokens[-1] * float(budget))).astype(np.int64)
    others = lengths[order, 1:].sum(1)
    return order[np.lexsort((np.where(strips % 2, -others, others), strips))]


def _sizes_when_padded(lengths: np.ndarray, budget: int, max_samples: int) -> np.ndarray:
    """With one side, ``lengths`` descend."""
    sizes, start, count, has_sides = [], 0, len(lengths), lengths.ndim > 1
    while start < count:
        first = int(lengths[start].sum()) if has_sides else lengths.item(start)
        size = min(budget // first, max_samples, count - start)
        if has_sides:
            widths = np.maximum.accumulate(lengths[start : start + size]).sum(1)
            size = int((widths * np.arange(1, size + 1) <= budget).sum())
        sizes.append(size or 1)  # rounding may take a sample just past the budget
        start += sizes[-1]
    return np.array(sizes)


def _stable_argsort(keys: np.ndarray) -> np.ndarray:
    # NumPy sorts keys of up to 16 bits by radix, which is several times faster.
    return np.argsort(keys.astype(np.min_scalar_type(keys.max()), copy=False), kind="stable")


def _bounds_of(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes)])
