import itertools
import math
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Sampler

from pyutils._core import ranks
from pyutils._core.checks import check_int, check_number
from pyutils.collate._batch_plan import BatchPlan, make_plan
from pyutils.collate._callers import find_caller
from pyutils.collate._layout import NO_LIMIT, as_count
from pyutils.collate._lengths import read_lengths

# About how many batches a window fills. A larger one wastes fewer tokens, and mixes less.
_WINDOW_FOR_PADDING, _WINDOW_FOR_PACKING = 128, 512
# How often an epoch is planned anew to fit the count, before it reuses the first epoch's batches.
_ATTEMPTS = 8


class Settings(NamedTuple):
    """The arguments of `TokenBatchSampler`, checked."""

    max_tokens: float
    pack: bool
    max_samples: int
    shuffle: bool
    seed: int
    accumulation: int
    rank: int | None
    world_size: int | None

    @staticmethod
    def read(
        max_tokens: Any,
        pack: bool = False,
        max_samples: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        accumulation: int = 1,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> "Settings":
        if isinstance(max_tokens, (float, np.floating)):
            max_tokens = check_number("max_tokens", max_tokens, 0, exclude=0)
        else:
            max_tokens = as_count(max_tokens, "max_tokens")
        max_samples = NO_LIMIT if max_samples is None else as_count(max_samples, "max_samples")
        seed = check_int("seed", seed, -(2**63), 2**64 - 1)
        accumulation = as_count(accumulation, "accumulation")
        options = (bool(pack), max_samples, bool(shuffle), seed, accumulation, rank, world_size)
        settings = Settings(max_tokens, *options)
        settings.place()
        return settings

    def place(self, iterating: bool = False) -> tuple[int, int]:
        """The rank and the world size. They are looked up late, as the group may start later."""
        own_rank, group_size = ranks.get_rank(), ranks.get_world_size()
        if not ranks.is_enabled() and os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
            if iterating and self.world_size is None:
                raise RuntimeError(
                    "WORLD_SIZE is set but no process group is running. Start the group before "
                    "the first batch, or pass rank and world_size."
                )
            own_rank, group_size = int(os.environ.get("RANK", 0)), int(os.environ["WORLD_SIZE"])
        size = group_size if self.world_size is None else as_count(self.world_size, "world_size")
        if self.rank is None and size not in (1, group_size):
            raise ValueError(f"world_size={size} is not the process group's, so pass rank too")
        rank = own_rank % size if self.rank is None else self.rank
        return check_int("rank", rank, 0, size - 1), size

    def seeds(self, *more: int) -> list[int]:
        return [*divmod(self.seed % 2**64, 2**32), *more]

    def describe(self) -> dict[str, Any]:
        """What the batches depend on, besides the samples."""
        limit = None if self.max_samples == NO_LIMIT else self.max_samples
        names = ("max_tokens", "pack", "shuffle", "seed")
        return {name: getattr(self, name) for name in names} | {"max_samples": limit}


def require_same(saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    for name, value in current.items():
        if saved.get(name) != value:
            raise ValueError(
                f"the state is from the middle of an epoch with other batches: {name} was "
                f"{saved.get(name)!r} and is now {value!r}. To give up the rest of that epoch, "
                "leave this object out of the restore."
            )


class TokenBatchSampler(Sampler[list[int]]):
    """The planner of `TokenLoader`, as a ``batch_sampler`` for a loader of your own.

    To resume in mid-epoch, call `step` after each trained batch. The state then holds the position,
    whatever the loader's workers have fetched ahead, and can be loaded at any world size.

    Args:
        lengths: Each sample's length, or a tuple with that of each side. They need not be whole.
        max_tokens: A batch's budget: its samples times the longest, or their sum with ``pack``.
        pack: Fill batches for `PackCollator`, not for padding.
        max_samples: The most samples in a batch.
        shuffle: If false, every epoch has the same batches, still grouped by length.
        seed: Must be the same on every rank.
        accumulation: Each rank's number of batches is a multiple of this.
        rank: By default the process group's. Pass the data-parallel one if the model is split too.
        world_size: Likewise.

    Example:
        >>> list(pyutils.TokenBatchSampler([3, 8, 4, 7], max_tokens=16, shuffle=False))
        [[1, 3], [2, 0]]
    """

    _count: int | None = None  # of the batches of all ranks in any epoch
    _is_stepped = False
    _was_loaded = False
    _was_run_through = False

    def __init__(
        self,
        lengths: Iterable[Any],
        max_tokens: float,
        *,
        pack: bool = False,
        max_samples: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        accumulation: int = 1,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        options = (pack, max_samples, shuffle, seed, accumulation, rank, world_size)
        self._settings = settings = Settings.read(max_tokens, *options)
        self._lengths, self._budget = read_lengths(lengths, settings.max_tokens, settings.pack)
        self._checksum = zlib.crc32(self._lengths.data)
        self._dealt_to = (settings.place()[1], settings.accumulation)
        self._begin(0)

    @property
    def epoch(self) -> int:
        """The epoch that the next iteration belongs to."""
        return self._epoch + self._was_run_through

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of ``epoch``, unless it is the current one."""
        epoch = check_int("epoch", epoch, 0, 2**32 - 1)
        if self._was_loaded and (epoch + 1, 0, 0) == (self._epoch, self._start, self._steps):
            self._begin(epoch, len(self._lengths))  # the loop saved its epoch after the last step
        elif epoch != self._epoch or self._was_run_through:
            self._begin(epoch)

    def step(self) -> None:
        """Count one trained batch. After an epoch's last, the next epoch begins."""
        self._count_batch()
        self._finish_epoch()

    def __len__(self) -> int:
        """This rank's batches in every whole epoch."""
        count, accumulation = self._count or self._plan_epoch()[1], self._settings.accumulation
        return -(-count // (self._settings.place()[1] * accumulation)) * accumulation

    def __iter__(self) -> Iterator[list[int]]:
        rank, size = self._settings.place(iterating=True)
        if size > 1 and find_caller("BatchSamplerShard", "DataLoaderDispatcher"):
            raise RuntimeError(
                "accelerate would divide batches that TokenBatchSampler has divided between the "
                "ranks already. Use a TokenLoader, or keep this loader out of `prepare`."
            )
        # A DataLoader makes iterators that it never uses, so the work waits for the first batch.
        return itertools.chain.from_iterable(self._run(rank, size))

    def _run(self, rank: int, size: int) -> Iterator[Iterable[list[int]]]:
        if self._was_run_through:
            self._begin(self._epoch + 1)
        plan = self._deal()
        if (first := self._steps * size + rank) or size > 1:
            plan = plan.select(np.arange(first, plan.batches, size))
        batches = plan.indices()
        yield itertools.islice(batches, max(plan.batches - 1, 0))
        # With the last batch, since Lightning never asks for the one after it.
        self._was_run_through = not (self._is_stepped and plan.batches)
        yield batches

    def state_dict(self) -> dict[str, Any]:
        """The epoch and the position, which are the same on every rank."""
        if self._was_run_through and not self._is_stepped:
            position = {"epoch": self._epoch + 1, "samples_done": 0, "start": 0, "steps": 0}
        else:
            position = {"epoch": self._epoch, "samples_done": self._samples_done()}
            position |= {"start": self._start, "steps": self._steps}
        return position | {
            "world_size": self._dealt_to[0],
            "accumulation": self._dealt_to[1],
            "fixed_count": self._has_fixed_count,
            "settings": self._describe(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from ``state``. The rank, world size and accumulation may have changed."""
        start, steps, saved = state["start"], state["steps"], state["settings"]
        if state["samples_done"] == saved["the number of lengths"] and saved != self._describe():
            start, steps = len(self._lengths), 0
        elif state["samples_done"]:
            require_same(saved, self._describe())
        self._begin(state["epoch"], start, steps)
        self._dealt_to, self._was_loaded = (state["world_size"], state["accumulation"]), True
        self._is_stepped |= bool(state["samples_done"])
        # Version 0.2.0 kept an epoch's first plan, whatever its count.
        self._has_fixed_count = state.get("fixed_count", False) or not state["samples_done"]

    def load_rank_states(self, states: Sequence[Mapping[str, Any]]) -> None:
        """For `Checkpointer`, on another number of ranks."""
        self.load_state_dict(states[0])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_settings": tuple(self._settings), "_plan": None, "_dealt": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_settings" not in state:  # as version 0.2.0 stored it
            state["_settings"] = [state.pop(f"_{name}") for name in Settings._fields]
            state |= {"_budget": state["_settings"][0], "_was_run_through": False}
            state["_dealt_to"] = (state["_settings"][-1], state["_settings"][-3])
            state["_has_fixed_count"] = not (state["_start"] or state["_steps"])
        vars(self).update(state, _settings=Settings(*state["_settings"]), _plan=None, _dealt=None)

    def _begin(self, epoch: int, start: int = 0, steps: int = 0) -> None:
        """The samples from ``start`` on are dealt to the ranks, who have taken ``steps``."""
        self._epoch, self._start, self._steps = epoch, start, steps
        self._was_run_through, self._was_loaded, self._has_fixed_count = False, False, True
        self._plan: BatchPlan | None = None
        self._dealt: BatchPlan | None = None

    def _count_batch(self) -> None:
        self._deal()
        self._steps += 1
        self._is_stepped, self._was_run_through = True, False

    def _finish_epoch(self) -> None:
        """Begin the next epoch if this one has no batch left."""
        if self._steps * self._dealt_to[0] >= self._schedule().batches:
            self._begin(self._epoch + 1)

    def _describe(self) -> dict[str, Any]:
        lengths = {"the number of lengths": len(self._lengths)}
        return lengths | {"the checksum of lengths": self._checksum} | self._settings.describe()

    def _samples_done(self) -> int:
        done = self._schedule().bounds[self._steps * self._dealt_to[0]] if self._steps else 0
        return min(self._start + int(done), len(self._lengths))

    def _deal(self) -> BatchPlan:
        """The schedule, dealt anew from the position if the ranks or accumulation have changed."""
        if (current := (self._settings.place()[1], self._settings.accumulation)) != self._dealt_to:
            self._start, self._steps, self._dealt = self._samples_done(), 0, None
            self._dealt_to = current
        return self._schedule()

    def _schedule(self) -> BatchPlan:
        """The batches of all ranks, which take them in turn."""
        if self._dealt is None:
            rest, (size, accumulation) = self._plan_epoch()[0].after(self._start), self._dealt_to
            self._dealt = rest.fill_to_multiple(size * accumulation)
        return self._dealt

    def _plan_epoch(self) -> tuple[BatchPlan, int]:
        """This epoch's batches, and the count that every epoch has: about that of epoch 0."""
        if self._plan is None or self._count is None:
            plan = self._draw(self._epoch)
            if self._count is None:
                count = (self._draw(0) if self._epoch else plan).batches
                if self._settings.shuffle:  # leave room, so that most epochs fit at once
                    others = [self._draw(epoch).batches for epoch in (1, 2, 3) if count < 1000]
                    count = max([count + count // 1000, *others])
                self._count = min(count, len(self._lengths))
            for attempt in range(1, _ATTEMPTS + 2):
                if plan.batches > self._count and self._has_fixed_count:
                    plan = self._draw(self._epoch, attempt)
            self._plan = plan.fill_to_multiple(self._count) if self._has_fixed_count else plan
        return self._plan, self._count

    def _draw(self, epoch: int, attempt: int = 0) -> BatchPlan:
        settings, lengths = self._settings, self._lengths
        if attempt > _ATTEMPTS:
            plan, random = self._draw(0), np.random.RandomState(settings.seeds(epoch))
            return plan.select(random.permutation(plan.batches))
        fewest = max(lengths.sum(dtype=float) / self._budget, len(lengths) / settings.max_samples)
        # Larger windows need fewer batches, but a single one gives the same in every epoch.
        window = (_WINDOW_FOR_PACKING if settings.pack else _WINDOW_FOR_PADDING) * (attempt + 1)
        windows = max(math.ceil(fewest / window), 2 if settings.shuffle and fewest >= 8 else 1)
        keys = (epoch, attempt) if attempt else (epoch,)
        seed = settings.seeds(*keys) if settings.shuffle else None
        return make_plan(lengths, self._budget, settings.max_samples, settings.pack, seed, windows)
