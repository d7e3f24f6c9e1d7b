"""Reads the lengths of samples, in whatever form they are given."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from pyutils.collate._tokenizer import IDS

Measure = Callable[[Any], Any]
_EXPECTED = "lengths must hold one number, or one tuple of them, for each sample"


def is_from_datasets(value: object, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("datasets"), name, ()))


def count_ids(sample: Any) -> int:
    if not isinstance(sample, Mapping) or IDS not in sample:
        raise ValueError(f"a sample has no {IDS!r}, so pass lengths: a function of a sample")
    ids = sample[IDS]
    if getattr(ids, "ndim", 1) != 1 or (len(ids) and isinstance(ids[0], list)):
        raise ValueError(f"{IDS!r} must have one dimension: tokenize without return_tensors")
    return len(ids)


def measure_dataset(dataset: Any, measure: Measure | None) -> Any:
    is_arrow = is_from_datasets(dataset, "Dataset") and dataset.format["type"] != "custom"
    if measure is None and is_arrow and len(dataset):
        import pyarrow.compute

        count_ids(dataset[0])  # for its errors
        tables = dataset.select_columns(IDS).with_format("arrow").iter(10_000)
        chunks = (chunk for table in tables for chunk in table[IDS].chunks)
        return np.concatenate([pyarrow.compute.list_value_length(chunk) for chunk in chunks])
    return [(measure or count_ids)(dataset[index]) for index in range(len(dataset))]


def read_lengths(lengths: Any, budget: float, pack: bool, first: int = 0) -> tuple[np.ndarray, int]:
    """Positive integers in the smallest dtype, and the budget in the same unit.

    There is a column for each side, unless the sides are packed. Errors count from ``first``.
    """
    if isinstance(lengths, Tensor):
        lengths = lengths.numpy(force=True)
    elif is_from_datasets(lengths, "Column"):
        source = lengths.source  # iterating the column would format one row at a time
        if is_from_datasets(source, "Dataset") and source.format["type"] != "custom":
            lengths = source.with_format("numpy", dtype=None)[lengths.column_name]
        lengths = lengths[:]
    elif not isinstance(lengths, list) and isinstance(lengths, Iterable):
        lengths = lengths if hasattr(lengths, "__array__") else list(lengths)
    try:
        array = np.asarray(lengths)
    except ValueError:
        raise TypeError(f"{_EXPECTED}, not the samples") from None
    if array.shape == (0,):
        raise ValueError("lengths is empty: it needs at least one sample")
    if array.dtype.kind not in "iuf" or array.ndim not in (1, 2) or not 0 < array[0].size <= 8:
        raise TypeError(f"{_EXPECTED}, not the samples: got {array.dtype} of shape {array.shape}")
    if not array.min() >= 0:
        index = np.argwhere(~(array >= 0))[0, 0]
        raise ValueError(f"sample {first + index} has the negative or NaN length {array[index]}")
    totals = array if array.ndim == 1 else array.sum(1)
    if (longest := totals.max().item()) > budget:
        over = np.flatnonzero(totals > budget)
        raise ValueError(
            f"sample {first + over[0]} has {totals[over[0]]} tokens, more than max_tokens={budget} "
            f"({len(over)} in all, up to {longest}): truncate or drop them, or raise max_tokens"
        )
    array = totals if pack else array
    if array.dtype.kind == "f":  # a power of two, so that halves and quarters stay exact
        scale = 2.0 ** (30 - math.ceil(math.log2(budget)))
        budget *= scale
        array = np.minimum(np.ceil(array.astype(np.float64) * scale), budget).astype(np.int64)
    return np.maximum(array, 1).astype(np.min_scalar_type(array.max()), "C"), max(int(budget), 1)
