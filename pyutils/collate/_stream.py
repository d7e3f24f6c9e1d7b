"""Token batches from an iterable dataset, which each worker groups one window at a time.

A worker's cursor holds the source's state from before its window, and the batches that it has taken
from it. The ranks exchange cursors at each step, so they end together and have one state.
"""

import contextlib
import copy
import functools
import itertools
import pickle
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from pyutils._core import ranks
from pyutils.collate._batch_plan import make_plan
from pyutils.collate._callers import find_caller
from pyutils.collate._lengths import Measure, is_from_datasets, read_lengths
from pyutils.collate._sampler import Settings, require_same
from pyutils.collate._tokenizer import IDS
from pyutils.collate._workers import Seeded, make_data_loader

Cursor = dict[str, Any]
# For each rank, its workers' cursors, with the worker that gave the latest batch last.
Position = list[dict[int, Cursor]]
Window = tuple[Cursor, list[Any], list[Any]]  # with its samples and their lengths


@dataclass
class _Reader(IterableDataset):
    dataset: Any
    measure: Measure
    collate: Callable[[list[Any]], Any]
    settings: Settings
    window: int
    epoch: int
    rank: int
    cursors: dict[int, Cursor]
    entropy: int  # the script's own seed, on which a source that samples at random may rely

    def __iter__(self) -> Iterator[tuple[Any, bytes] | None]:
        settings, info = self.settings, get_worker_info()
        worker, last = info.id if info else 0, next(reversed(self.cursors), -1)
        if info and worker <= last < info.num_workers - 1:
            yield None  # a new DataLoader starts at worker 0, whose turn it is not
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self.epoch)
        saved = self.cursors.get(worker)
        windows = self._resume(worker, saved) if saved else self._read(worker)
        for cursor, samples, lengths in windows:
            keys = settings.seeds(self.epoch, self.rank, worker, cursor["window"])
            sizes = read_lengths(lengths, settings.max_tokens, settings.pack, cursor["first"])
            seed = keys if settings.shuffle else None
            plan = make_plan(*sizes, settings.max_samples, settings.pack, seed)
            batches = enumerate(plan.fill_to_multiple(settings.accumulation).indices(), 1)
            for done, indices in itertools.islice(batches, cursor["done"], None):
                with Seeded(*keys, done):
                    batch = self.collate([samples[index] for index in indices])
                # As bytes, which pinning leaves alone. The source's state is sent once.
                yield batch, pickle.dumps((worker, (cursor if done == 1 else {}) | {"done": done}))
            samples.clear()

    def _read(self, worker: int, window: int = 0, first: int = 0) -> Iterator[Window]:
        source, settings = self.dataset, self.settings
        has_state = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
        least = settings.max_tokens / settings.max_samples
        stream = None
        while True:
            # Until it is iterated, a dataset of the datasets library reports its previous pass.
            is_stale = stream is None and is_from_datasets(source, "IterableDataset")
            state = copy.deepcopy(source.state_dict()) if has_state and not is_stale else None
            samples, lengths, room = [], [], self.window * settings.max_tokens
            with Seeded(self.entropy, self.epoch, worker, window):
                for sample in (stream := iter(source) if stream is None else stream):
                    samples.append(sample)
                    lengths.append(length := self.measure(sample))
                    cost = sum(length) if isinstance(length, (tuple, list)) else length
                    room -= max(float(cost) if cost > 0 else 1, least)
                    # So many samples can always be split into whole accumulations.
                    if is_full := room <= 0 and len(samples) % settings.accumulation == 0:
                        break
            if not samples:
                return
            cursor = {"window": window, "first": first, "source": state, "entropy": self.entropy}
            window, first = window + 1, first + len(samples)
            yield cursor | {"digest": _digest(samples, lengths), "done": 0}, samples, lengths
            if not is_full:
                return

    def _resume(self, worker: int, saved: Cursor) -> Iterator[Window]:
        source = self.dataset

        def from_saved(windows: Iterator[Window]) -> Iterator[Window] | None:
            cursor, samples, lengths = next(windows, ({}, [], []))
            is_same = bool(samples) and cursor["digest"] == saved["digest"]
            return itertools.chain([(saved, samples, lengths)], windows) if is_same else None

        windows = None
        if saved["source"] is not None:
            keeps_loaded_state = is_from_datasets(source, "IterableDataset")
            start = {} if keeps_loaded_state else copy.deepcopy(source.state_dict())
            source.load_state_dict(copy.deepcopy(saved["source"]))
            with contextlib.suppress(LookupError):  # datasets cannot load a shuffled worker's state
                windows = from_saved(self._read(worker, saved["window"], saved["first"]))
            if keeps_loaded_state or not windows:
                source.load_state_dict(start)
        # No state, or one that leaves samples out, as that of a shuffle buffer does.
        windows = windows or from_saved(itertools.islice(self._read(worker), saved["window"], None))
        if windows is None:
            raise ValueError(
                f"the stream no longer gives the samples that it gave from number {saved['first']} "
                "on. Give its shuffling a seed, or leave the loader out of the restore."
            )
        return windows


def _digest(samples: list[Any], lengths: list[Any]) -> int | None:
    """Tells one window from another, or is None where lengths and ids cannot."""
    ends = [s[IDS] for s in (samples[0], samples[-1]) if isinstance(s, Mapping) and IDS in s]
    values = [x.tolist() if hasattr(x, "tolist") else x for x in (*lengths, *ends)]
    is_uniform = values.count(values[0]) == len(values)
    return None if is_uniform else zlib.crc32(repr(values).encode())


class Stream:
    """What `TokenLoader` does for an iterable dataset."""

    def __init__(self, source: Any, settings: Settings, window: int, options: Any) -> None:
        dataset, measure, collate = source
        self._reader = functools.partial(_Reader, dataset, measure, collate, settings, window)
        self._settings, self._window = settings, window
        self._options = options | {"persistent_workers": False}  # each pass has other cursors
        self._group: Any = None
        self._begin(0, [])

    def _begin(self, epoch: int, position: Position) -> None:
        self.epoch, self._position = epoch, position
        # The pass in progress, and a batch that was handed out before the previous was trained.
        self._steps: Iterator[tuple[Any, Position]] | None = None
        self._ahead: tuple[Any, Position] | None = None

    def __iter__(self) -> Iterator[Any]:
        # With no length to go by, Lightning takes a batch before it trains on the previous one.
        fetcher = find_caller("_PrefetchDataFetcher")
        return self._hand_out(reads_ahead=bool(fetcher and fetcher.prefetch_batches))

    def rewind(self) -> None:
        self._begin(self.epoch, [])

    def _hand_out(self, reads_ahead: bool) -> Iterator[Any]:
        if self._ahead:
            yield self._ahead[0]
        while True:
            if self._ahead:
                self._position, self._ahead = self._ahead[1], None
            steps, self._steps = self._steps or self._run(), None  # after an error, start afresh
            if (step := next(steps, None)) is None:
                return self._begin(self.epoch + 1, [])
            self._steps = steps
            if reads_ahead:
                self._ahead = step
            else:
                self._position = step[1]
            yield step[0]

    def _run(self) -> Iterator[tuple[Any, Position]]:
        rank, size = self._settings.place(iterating=True)
        processes = ranks.get_world_size() if size > 1 else 1
        position = self._position or [{} for _ in range(processes)]
        cursors = position[ranks.get_rank() % processes]
        entropy = next((cursor["entropy"] for cursor in cursors.values()), torch.initial_seed())
        reader = self._reader(self.epoch, rank, cursors, entropy)
        items = filter(None, make_data_loader(reader, entropy + self.epoch, **self._options))
        if processes > 1 and self._group is None and "gloo" not in torch.distributed.get_backend():
            self._group = torch.distributed.new_group(backend="gloo")  # NCCL would wait for the GPU
        batch = None

        def fetch() -> bytes | None:
            nonlocal batch
            batch, update = next(items, (None, None))
            return update

        gather = functools.partial(ranks.gather_results, fetch, self._group, call="TokenLoader")
        while True:
            updates: list[Any] = gather() if processes > 1 else [fetch()]
            if None in updates and not position[0]:
                raise ValueError(
                    f"the stream of rank {updates.index(None)} has no samples in epoch {self.epoch}"
                    ". A generator can be read only once: pass an object with __iter__."
                )
            if None in updates:
                return
            position = [dict(cursors) for cursors in position]
            for cursors, (worker, update) in zip(position, map(pickle.loads, updates), strict=True):
                cursors[worker] = cursors.pop(worker, {}) | update
                if update.get("window") == 0:  # Ranks that were given a rank may share their data.
                    _refuse_copies(position if self._settings.rank is None else [cursors])
            yield batch, position

    def _describe(self) -> dict[str, Any]:
        return self._settings.describe() | {
            "accumulation": self._settings.accumulation,
            "window": self._window,
            "the world size": self._settings.place()[1],
            "num_workers": self._options.get("num_workers", 0),
        }

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "cursors": self._position, "settings": self._describe()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["cursors"]:
            require_same(state["settings"], self._describe())
        self._begin(state["epoch"], state["cursors"])


def _refuse_copies(position: Position) -> None:
    digests = [c["digest"] for cursors in position for c in cursors.values() if c["digest"]]
    if len(set(digests)) < len(digests):
        raise ValueError(
            "two ranks or workers read the same samples from the stream. Divide it between them: "
            "by datasets.distributed.split_dataset_by_node, or by rank and get_worker_info()."
        )
