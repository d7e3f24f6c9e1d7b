import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from pyutils.collate._callers import find_caller, take_state_from_lightning
from pyutils.collate._collate import collate
from pyutils.collate._fields import ALL, Field
from pyutils.collate._layout import as_count
from pyutils.collate._lengths import Measure, count_ids, measure_dataset
from pyutils.collate._pack_collator import PackCollator
from pyutils.collate._sampler import Settings, TokenBatchSampler
from pyutils.collate._stream import Stream
from pyutils.collate._tokenizer import TokenizerFields, read_tokenizer
from pyutils.collate._workers import Seeded, make_data_loader

_TOKEN_FIELDS = TokenizerFields(read_tokenizer(types.SimpleNamespace(pad_token_id=0)), {})
_LOADER_OPTIONS = {"num_workers", "pin_memory", "timeout", "worker_init_fn", "prefetch_factor"}
_LOADER_OPTIONS |= {"multiprocessing_context", "persistent_workers"}


class TokenLoader:
    """Batches that fill a token budget, divided between the ranks, and resumable at any batch.

    ``for batch in loader`` runs the rest of an epoch and then moves to the next. The state is the
    same on every rank.

    Args:
        dataset: Map-style, or any iterable. Each rank and worker batches what an iterable yields
            to it, and all ranks stop when the first runs out.
        max_tokens: A batch's budget: its samples times the longest, or their sum with ``pack``.
        lengths: A sequence, or a function of a sample; by default the length of ``input_ids``. A
            tuple costs the sum of each side's padded size. Numbers need not be whole.
        pack: Join each batch into one row. The model must keep the samples apart.
        collate_fn: By default `PackCollator` with ``pack``. Otherwise labels are padded with -100
            and the rest with 0, and ``input_ids`` get an ``attention_mask``.
        window: About how many batches of an iterable dataset each worker holds and groups at once.
        **options: Those of `TokenBatchSampler`, such as ``seed`` and ``accumulation``, and those
            of ``DataLoader`` for workers and ``pin_memory``.

    Example:
        >>> dataset = [{"input_ids": [7] * n} for n in (3, 8, 4, 7)]
        >>> loader = pyutils.TokenLoader(dataset, max_tokens=16)
        >>> sorted(tuple(batch["input_ids"].shape) for batch in loader), loader.epoch
        ([(2, 4), (2, 8)], 1)
    """

    batch_sampler = None  # Lightning reads it from any loader that has a sampler.

    def __init__(
        self,
        dataset: Any,
        max_tokens: float,
        *,
        lengths: Iterable[Any] | Measure | None = None,
        pack: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        window: int = 128,
        **options: Any,
    ) -> None:
        if unknown := sorted(set(options) - _LOADER_OPTIONS - set(Settings._fields)):
            raise TypeError(f"TokenLoader makes and orders the batches, and takes no {unknown[0]}")
        is_indexed = hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
        if isinstance(dataset, (dict, str)) or not (is_indexed or isinstance(dataset, Iterable)):
            raise TypeError(f"dataset must be one dataset of samples, got {type(dataset).__name__}")
        loading = {name: options.pop(name) for name in _LOADER_OPTIONS & set(options)}
        settings = Settings.read(max_tokens, pack, **options)
        collate_fn = collate_fn or (PackCollator() if pack else _pad)
        measure = lengths if callable(lengths) else None
        self.dataset = dataset
        # Lightning sets the epoch through this name.
        self.sampler: TokenBatchSampler | None = None
        self._batches: Stream | _Epochs
        if not is_indexed:
            if lengths is not None and measure is None:
                raise TypeError("for an iterable dataset, lengths must be a function of a sample")
            source = (dataset, measure or count_ids, collate_fn)
            self._batches = Stream(source, settings, as_count(window, "window"), loading)
            return
        if lengths is None or measure:
            with Seeded(settings.seed):  # so that every rank measures a random dataset alike
                lengths = measure_dataset(dataset, measure)
        self.sampler = TokenBatchSampler(lengths, **settings._asdict())  # type: ignore[arg-type]
        if (count := len(self.sampler._lengths)) != len(dataset):
            raise ValueError(f"lengths has {count} entries, but the dataset has {len(dataset)}")
        self._batches = _Epochs(_Fetcher(dataset, collate_fn, settings.seed), self.sampler, loading)

    @property
    def epoch(self) -> int:
        """The epoch in progress, from 0."""
        return self._batches.epoch

    def __len__(self) -> int:
        """This rank's batches in every whole epoch."""
        if self.sampler is None:
            raise TypeError("a TokenLoader of an iterable dataset has no len()")
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        if find_caller("_EvaluationLoop", "_PredictionLoop"):
            self._batches.rewind()  # Lightning's sanity check leaves a pass unfinished
        elif state := take_state_from_lightning(self):
            self.load_state_dict(state)
        return iter(self._batches)

    def state_dict(self) -> dict[str, Any]:
        """The position after the latest batch that was handed out."""
        return self._batches.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from ``state``. An iterable dataset needs the same ranks and workers."""
        if ("cursors" in state) != (self.sampler is None):
            raise ValueError("of the state and this loader, only one is for an iterable dataset")
        self._batches.load_state_dict(state)

    def load_rank_states(self, states: Sequence[Mapping[str, Any]]) -> None:
        """For `Checkpointer`, on another number of ranks."""
        self.load_state_dict(states[0])


def _pad(samples: list[Any]) -> Any:
    return collate(samples, _TOKEN_FIELDS if isinstance(samples[0], Mapping) else {ALL: Field()})


@dataclass
class _Fetcher:
    dataset: Any
    collate: Callable[[list[Any]], Any]
    seed: int

    def __getitem__(self, task: tuple[int, list[int]]) -> Any:
        epoch, indices = task
        with Seeded(self.seed, epoch, indices[0]):
            if fetch_all := getattr(self.dataset, "__getitems__", None):
                return self.collate(fetch_all(indices))
            return self.collate([self.dataset[index] for index in indices])


@dataclass
class _Tasks:
    """The epoch travels with each batch's indices, since workers may outlive it."""

    sampler: TokenBatchSampler

    def __iter__(self) -> Iterator[tuple[int, list[int]]]:
        epoch = self.sampler.epoch
        return ((epoch, indices) for indices in self.sampler)


class _Epochs:
    """What `TokenLoader` does for a map-style dataset."""

    def __init__(self, fetcher: _Fetcher, sampler: TokenBatchSampler, options: Any) -> None:
        self._sampler, self._loads = sampler, 0
        self._loader = make_data_loader(fetcher, fetcher.seed, sampler=_Tasks(sampler), **options)
        sampler._is_stepped = True

    @property
    def epoch(self) -> int:
        return self._sampler.epoch

    def __iter__(self) -> Iterator[Any]:
        # The epoch ends when the loop does, so a state saved at its last batch resumes with an
        # empty pass, and the script still does whatever follows that loop.
        loads, epoch = self._loads, self._sampler.epoch
        try:
            for batch in self._loader:
                self._sampler._count_batch()
                yield batch
                if loads != self._loads:  # the loop went back to a checkpoint
                    yield from self
                    return
        finally:
            if (loads, epoch) == (self._loads, self._sampler._epoch):
                self._sampler._finish_epoch()

    def rewind(self) -> None:
        self._sampler._begin(self.epoch)
        self._loads += 1

    def state_dict(self) -> dict[str, Any]:
        return self._sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sampler.load_state_dict(state)
        self._loads += 1
