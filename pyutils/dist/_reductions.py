"""Sums and means of metrics over ranks.

Every rank gathers all the values and adds them in rank order, so all get the same bits.
A DTensor counts as its whole value on every rank.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from pyutils._core.conversion import as_numpy
from pyutils._core.ordering import sorted_keys
from pyutils._core.ranks import (
    Group,
    exchange_device,
    gather_results,
    get_rank,
    get_world_size,
    is_enabled,
)
from pyutils._core.sharding import full_tensor, is_dtensor
from pyutils._core.types import FloatOrTensor


class _RankValue(NamedTuple):
    """One rank's value. Arrays unpickle many times faster than tensors."""

    array: np.ndarray
    dtype: torch.dtype | None  # These two are None unless the value was a tensor.
    device_type: str | None


def all_reduce_mean(x: FloatOrTensor, *, group: Group = None) -> FloatOrTensor:
    """Average a number over ranks.

    Args:
        x: A number, or a tensor with one element.
        group: The ranks that take part.

    Returns:
        The mean as a Python float. One process gets ``x`` itself.

    Example:
        >>> pyutils.all_reduce_mean(0.5)
        0.5
    """
    if get_world_size(group) == 1:
        return x
    x = full_tensor(x)
    values = gather_results(
        lambda: _as_float("x", x), group, call="all_reduce_mean", device=exchange_device([x])
    )
    return sum(values) / len(values)


def reduce_dict(
    input_dict: Mapping[Any, Any], average: bool = True, *, group: Group = None
) -> Mapping[Any, Any]:
    """Average or sum each value over ranks. Unequal keys or shapes raise on every rank.

    Args:
        input_dict: Numbers, tensors or arrays.
        average: False gives the sums.
        group: The ranks that take part.

    Returns:
        Detached tensors under sorted keys. One process gets ``input_dict`` itself.

    Example:
        >>> pyutils.reduce_dict({"loss": torch.tensor(2.0)})
        {'loss': tensor(2.)}
    """
    world_size = get_world_size(group)
    if world_size == 1:
        return input_dict
    if (scalars := _reduce_scalars(input_dict, average, group)) is not None:
        return scalars
    parts = _gather_by_key("reduce_dict", input_dict, functools.partial(_pack, "input_dict"), group)
    reduced = {}
    for key in sorted_keys(parts):
        if missing := [rank for rank in range(world_size) if rank not in parts[key]]:
            raise ValueError(f"input_dict has no key {key!r} on rank(s) {missing}")
        result = _reduce(key, parts[key], average)
        reduced[key] = _as_tensor(result, parts[key], input_dict[key])
    return reduced


def dist_all_gather_dict_avg(
    dict_obj: Mapping[Any, Any],
    world_size: int | None = None,
    rank: int | None = None,
    *,
    group: Group = None,
) -> dict[Any, Any]:
    """Average each key over the ranks that have it.

    Args:
        dict_obj: Numbers, tensors or arrays.
        world_size: If given, it must be the group's.
        rank: Likewise.
        group: The ranks that take part.

    Returns:
        The means. Tensors stay tensors, and numbers numbers.

    Example:
        >>> pyutils.dist_all_gather_dict_avg({"loss": 0.5})
        {'loss': 0.5}
    """
    if not is_enabled():
        return dict(dict_obj)

    def pack(values: Mapping[Any, Any]) -> dict[Any, _RankValue]:
        if world_size not in (None, get_world_size(group)) or rank not in (None, get_rank(group)):
            raise ValueError(
                f"got rank={rank} and world_size={world_size} "
                f"on rank {get_rank(group)} of {get_world_size(group)}"
            )
        return _pack("dict_obj", values)

    averages: dict[Any, Any] = {}
    for key, parts in _gather_by_key("dist_all_gather_dict_avg", dict_obj, pack, group).items():
        mean = _reduce(key, parts, average=True)
        if any(part.dtype is not None for part in parts.values()):
            averages[key] = _as_tensor(mean, parts, dict_obj.get(key))
        else:
            averages[key] = mean if mean.ndim else mean.item()
    return averages


def gather_score(x: FloatOrTensor, n: FloatOrTensor, *, group: Group = None) -> FloatOrTensor:
    """Average a score over ranks, weighted by their samples.

    Args:
        x: This rank's mean score.
        n: Its number of samples. With 0, ``x`` does not count.
        group: The ranks that take part.

    Returns:
        A 0-d float32 tensor, which is NaN if every ``n`` is 0. With no group, ``x`` itself.

    Example:
        >>> pyutils.gather_score(0.75, n=100)
        0.75
    """
    if not is_enabled():
        return x
    x, n = full_tensor(x), full_tensor(n)

    def weigh() -> tuple[float, float]:
        weight = _as_float("n", n)
        if not weight >= 0:
            raise ValueError(f"n must be at least 0, got {n!r}")
        # A rank with no samples usually has NaN for its score.
        return (_as_float("x", x) * weight if weight else 0.0), weight

    sums = gather_results(weigh, group, call="gather_score", device=exchange_device([x, n]))
    total, count = map(sum, zip(*sums, strict=True))
    if isinstance(x, torch.Tensor):
        device = x.device
    else:
        device = torch.device("cuda" if "nccl" in torch.distributed.get_backend(group) else "cpu")
    return torch.tensor(total / count if count else math.nan, dtype=torch.float32, device=device)


def _reduce_scalars(values: Any, average: bool, group: Group) -> dict[Any, torch.Tensor] | None:
    """Reduce a step's losses as one vector. Every rank gets None if any holds something else."""
    keys = sorted_keys(values) if isinstance(values, Mapping) else []
    tensors = [values[key] for key in keys]

    def flatten() -> tuple[Any, list[float]] | None:
        if set(map(type, tensors)) != {torch.Tensor}:
            return None
        dtypes, shapes = {t.dtype for t in tensors}, [t.shape for t in tensors]
        if len(dtypes) > 1 or not tensors[0].is_floating_point() or {*shapes} - {(), (1,)}:
            return None
        if len({t.device for t in tensors}) > 1:
            return None
        layout = keys, list(map(len, shapes)), tensors[0].dtype
        if tensors[0].is_cpu:
            return layout, [t.item() for t in tensors]
        return layout, torch.hstack(tensors).tolist()  # This waits for the device only once.

    ranks: list = gather_results(
        flatten, group, call="reduce_dict", device=exchange_device(tensors)
    )
    if any(rank is None or rank[0] != ranks[0][0] for rank in ranks):
        return None
    divisor = len(ranks) if average else 1
    results = [sum(column) / divisor for column in zip(*(rank[1] for rank in ranks), strict=True)]
    parts = zip(keys, ranks[0][0][1], tensors[0].new_tensor(results).unbind(), strict=True)
    return {key: result[None] if ndim else result for key, ndim, result in parts}


def _as_array(name: str, value: Any) -> np.ndarray:
    array = as_numpy(value)
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biufc":
        raise TypeError(f"{name} must be a number, a tensor or an array, got {value!r}")
    return array


def _as_float(name: str, value: Any) -> float:
    array = _as_array(name, value)
    if array.size != 1:
        raise ValueError(f"{name} must be a single number, got shape {array.shape}")
    return float(array.item())


def _pack(name: str, values: Mapping[Any, Any]) -> dict[Any, _RankValue]:
    if not isinstance(values, Mapping):
        raise TypeError(f"{name} must be a mapping, got {type(values).__name__}")
    parts = {}
    for key, value in values.items():
        array = _as_array(f"{name}[{key!r}]", value)
        if isinstance(value, torch.Tensor):
            parts[key] = _RankValue(array, value.dtype, value.device.type)
        else:
            parts[key] = _RankValue(array, None, None)
    return parts


def _gather_by_key(
    call: str, values: Any, pack: Callable[[Any], dict[Any, _RankValue]], group: Group
) -> dict[Any, dict[int, _RankValue]]:
    """Return, for each key on any rank, the parts by rank."""
    device = None
    if isinstance(values, Mapping):  # Or else `pack` raises, on every rank.
        device = exchange_device(values.values())
        # Joining shards is a collective, so all ranks must go in one order.
        if sharded := [key for key, value in values.items() if is_dtensor(value)]:
            values = {**values, **{key: full_tensor(values[key]) for key in sorted_keys(sharded)}}
    by_key: dict[Any, dict[int, _RankValue]] = {}
    for rank, parts in enumerate(
        gather_results(lambda: pack(values), group, call=call, device=device)
    ):
        for key, part in parts.items():
            by_key.setdefault(key, {})[rank] = part
    return by_key


def _reduce(key: Any, parts: dict[int, _RankValue], average: bool) -> np.ndarray:
    shapes = {rank: part.array.shape for rank, part in parts.items()}
    if len(set(shapes.values())) > 1:
        raise ValueError(f"the shape of {key!r} differs by rank: {shapes}")
    stacked = np.stack([part.array for part in parts.values()])
    wide = np.int64 if stacked.dtype.kind in "biu" else np.promote_types(stacked.dtype, np.float64)
    with np.errstate(all="ignore"):  # Infinities give NaN without a warning, as in torch.
        total = stacked.sum(axis=0, dtype=wide)
        return np.asarray(total / len(parts) if average else total)


def _as_tensor(result: np.ndarray, parts: dict[int, _RankValue], own: Any) -> torch.Tensor:
    """Give a result the dtype of the ranks' tensors, and the device of this rank's."""
    wide = torch.from_numpy(result)
    dtypes = [part.dtype for part in parts.values() if part.dtype is not None]
    if not dtypes:
        return wide
    dtype = functools.reduce(torch.promote_types, dtypes)
    if not torch.can_cast(wide.dtype, dtype):  # A mean of integers, or a sum of bools.
        dtype = torch.get_default_dtype() if wide.is_floating_point() else wide.dtype
    elif wide.dtype == torch.int64 and not torch.equal(wide.to(dtype).long(), wide):
        dtype = torch.int64  # The sum outgrew its type.
    if isinstance(own, torch.Tensor):
        return wide.to(dtype).to(own.device)
    return wide.to(dtype).to(next(s.device_type for s in parts.values() if s.device_type))
