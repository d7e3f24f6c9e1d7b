import itertools
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Sampler

from pyutils._core import ranks
from pyutils._core.checks import check_int
from pyutils._core.warnings import warn
from pyutils.collate._batch_plan import Plan, make_plan
from pyutils.collate._layout import NO_LIMIT, as_count

# Indices become Python ints for so many batches at a time, which bounds their memory.
_BATCHES_PER_CHUNK = 256


class TokenBatchSampler(Sampler[list[int]]):
    """A ``batch_sampler`` that fills batches to a token budget, and resumes in mid-epoch.

    Call `step` after each trained batch. The state then holds the position, whatever the loader's
    workers have fetched ahead, and can be loaded at any world size.

    Args:
        lengths: The number of tokens in each sample of the dataset.
        max_tokens: A batch's budget: its samples times the longest, or their sum with ``pack``.
        pack: Fill batches for `PackCollator`, not for padding.
        max_samples: The most samples in a batch.
        shuffle: If false, every epoch has the same batches in the same order.
        seed: Must be the same on every rank.
        accumulation: Each rank's number of batches is a multiple of this.
        rank: By default the process group's.
        world_size: By default the process group's.
    """

    def __init__(
        self,
        lengths: Iterable[int],
        max_tokens: int,
        *,
        pack: bool = False,
        max_samples: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        accumulation: int = 1,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._max_tokens = as_count(max_tokens, "max_tokens")
        self._lengths = _read_lengths(lengths, self._max_tokens)
        self._max_samples = (
            NO_LIMIT if max_samples is None else as_count(max_samples, "max_samples")
        )
        self._pack, self._shuffle = bool(pack), bool(shuffle)
        self._seed = check_int("seed", seed, -(2**63), 2**64 - 1)
        self._accumulation = as_count(accumulation, "accumulation")
        self._rank, self._world_size = _find_place(rank, world_size)
        self._checksum = zlib.crc32(self._lengths.data)
        self._begin(0)

    @property
    def epoch(self) -> int:
        """The epoch that the next iteration belongs to."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of ``epoch``, unless it is the current one."""
        if (epoch := check_int("epoch", epoch, 0, 2**32 - 1)) != self._epoch:
            self._begin(epoch)

    def step(self) -> None:
        """Count one trained batch. After an epoch's last, the next epoch begins."""
        self._steps += 1
        if self._steps * self._world_size >= self._schedule().batches:
            self._begin(self._epoch + 1)

    def __len__(self) -> int:
        """This rank's batches in the whole epoch, even after a resume."""
        multiple = self._world_size * self._accumulation
        return -(-self._whole_plan().batches // multiple) * self._accumulation

    def __iter__(self) -> Iterator[list[int]]:
        plan = self._schedule()
        first = self._steps * self._world_size + self._rank
        if first or self._world_size > 1:
            plan = plan.select(np.arange(first, plan.batches, self._world_size))
        return itertools.chain.from_iterable(_chunks(plan))

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank."""
        done = int(self._schedule().bounds[self._steps * self._world_size]) if self._steps else 0
        return {
            "epoch": self._epoch,
            "samples_done": min(self._start + done, len(self._lengths)),
            "start": self._start,
            "steps": self._steps,
            "world_size": self._world_size,
            "accumulation": self._accumulation,
            "settings": self._settings(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from ``state``. The rank, world size and accumulation may have changed."""
        if state["samples_done"]:
            for name, value in self._settings().items():
                if state["settings"][name] != value:
                    raise ValueError(
                        f"the state is from the middle of an epoch with other batches: {name} was "
                        f"{state['settings'][name]!r} and is now {value!r}. To give up the rest of "
                        "that epoch, leave the sampler out of the restore and call set_epoch."
                    )
        if (state["world_size"], state["accumulation"]) == (self._world_size, self._accumulation):
            self._begin(state["epoch"], state["start"], state["steps"])
        elif 0 < state["samples_done"] == len(self._lengths):  # only repeats were left
            self._begin(state["epoch"] + 1)
        else:
            self._begin(state["epoch"], state["samples_done"])

    def _begin(self, epoch: int, start: int = 0, steps: int = 0) -> None:
        """The samples from ``start`` on are dealt to the ranks, who have taken ``steps``."""
        self._epoch, self._start, self._steps = epoch, start, steps
        self._plan: Plan | None = None
        self._dealt: Plan | None = None

    def _settings(self) -> dict[str, Any]:
        """All that an epoch's batches depend on."""
        return {
            "the number of lengths": len(self._lengths),
            "the checksum of lengths": self._checksum,
            "max_tokens": self._max_tokens,
            "max_samples": None if self._max_samples == NO_LIMIT else self._max_samples,
            "pack": self._pack,
            "shuffle": self._shuffle,
            "seed": self._seed,
        }

    def _whole_plan(self) -> Plan:
        if self._plan is None:
            seed = [*divmod(self._seed % 2**64, 2**32), self._epoch] if self._shuffle else None
            limits = (self._max_tokens, self._max_samples)
            self._plan = make_plan(self._lengths, *limits, self._pack, seed)
        return self._plan

    def _schedule(self) -> Plan:
        """The batches of all ranks, which take them in turn."""
        if self._dealt is None:
            rest = self._whole_plan().after(self._start)
            self._dealt = rest.fill_to_multiple(self._world_size * self._accumulation)
            if repeats := len(self._dealt.order) - len(rest.order):
                warn(
                    f"{len(rest.order)} samples cannot give {self._world_size} ranks a multiple of "
                    f"{self._accumulation} batches each, so the epoch has {repeats} repeats",
                )
        return self._dealt


def _chunks(plan: Plan) -> Iterator[list[list[int]]]:
    for first in range(0, plan.batches, _BATCHES_PER_CHUNK):
        bounds = plan.bounds[first : first + _BATCHES_PER_CHUNK + 1]
        indices = plan.order[bounds[0] : bounds[-1]].tolist()
        yield [indices[a:b] for a, b in itertools.pairwise((bounds - bounds[0]).tolist())]


def _read_lengths(lengths: Any, max_tokens: int) -> np.ndarray:
    """A copy in the smallest dtype, where an empty sample counts as one token."""
    if isinstance(lengths, Tensor):
        lengths = lengths.numpy(force=True)
    elif not isinstance(lengths, (list, np.ndarray)) and isinstance(lengths, Iterable):
        lengths = lengths if hasattr(lengths, "__array__") else list(lengths)
    if isinstance(lengths, list) and lengths and isinstance(lengths[0], (list, Mapping)):
        raise TypeError("lengths must hold one integer for each sample, not the samples")
    array = np.asarray(lengths)
    if array.shape == (0,):
        raise ValueError("lengths is empty: it needs at least one sample")
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise TypeError(
            "lengths must hold one integer for each sample, "
            f"got {array.dtype} of shape {array.shape}"
        )
    if array.min() < 0:
        index = (array < 0).argmax()
        raise ValueError(f"sample {index} has the negative length {array[index]}")
    if (longest := int(array.max())) > max_tokens:
        over = np.flatnonzero(array > max_tokens)
        raise ValueError(
            f"sample {over[0]} has {array[over[0]]} tokens, more than max_tokens={max_tokens} "
            f"({len(over)} in all, up to {longest}): truncate or drop such samples"
        )
    return np.maximum(array, 1).astype(np.min_scalar_type(longest))


def _find_place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if world_size is None:
        world_size = ranks.get_world_size()
        if not ranks.is_enabled() and os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
            warn(
                "WORLD_SIZE is set but no process group is running, so every process gets every "
                "batch. Make the sampler after init_process_group, or pass rank and world_size.",
            )
    world_size = as_count(world_size, "world_size")
    if rank is None and world_size > 1:
        if world_size != ranks.get_world_size():
            raise ValueError(
                f"world_size={world_size} is not the process group's, so pass rank too"
            )
        rank = ranks.get_rank()
    return check_int("rank", rank or 0, 0, world_size - 1), world_size
