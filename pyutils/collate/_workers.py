"""Runs a dataset that makes whole batches under a DataLoader, apart from the global generators."""

import functools
import random
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info


class Seeded:
    """A context whose random numbers depend only on ``keys``, so that a resume repeats them."""

    def __init__(self, *keys: int) -> None:
        self._seed = zlib.crc32(repr(keys).encode())

    def __enter__(self) -> None:
        self._states = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
        random.seed(self._seed)
        np.random.seed(self._seed ^ 1)
        torch.default_generator.manual_seed(self._seed ^ 2)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        random.setstate(self._states[0])
        np.random.set_state(self._states[1])
        torch.set_rng_state(self._states[2])
        if isinstance(error, StopIteration):  # a DataLoader would take it for the end of the epoch
            raise RuntimeError("the dataset or collate_fn raised StopIteration") from error


def make_data_loader(batches: Any, seed: int, **options: Any) -> DataLoader:
    """``batches`` wraps the user's dataset, which is its ``dataset``."""
    options["worker_init_fn"] = functools.partial(_start_worker, options.get("worker_init_fn"))
    generator = torch.Generator().manual_seed(seed % 2**63)
    return DataLoader(batches, batch_size=None, collate_fn=_as_is, generator=generator, **options)


def _start_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # where users shard their dataset
    if worker_init_fn is not None:
        worker_init_fn(worker)


def _as_is(batch: Any) -> Any:
    return batch
