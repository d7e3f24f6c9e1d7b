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
from pyutils._core.sharding import is_dtensor, full_tensor
from pyutils._core.types import FloatOrTensor


class _Share(NamedTuple):
    """One rank's value. Arrays unpickle many times faster than tensors."""

    array: np.ndarray
    dtype: torch.dtype | None  # These two are None unless the value was a tensor.
    device_type: str | None


def all_reduce_mean(x: FloatOrTensor, *, group: Group = None) -> FloatOrTensor:
    """Return the mean of ``x`` over ranks as a Python float. One process gets ``x`` itself."""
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
    """Average or sum each value over ranks, into a dict of tensors with sorted keys.

    One process gets ``input_dict`` itself. Unequal keys or shapes raise on every rank.
    """
    world_size = get_world_size(group)
    if world_size == 1:
        return input_dict
    shares = _gather_shares(
        "reduce_dict", input_dict, functools.partial(_pack, "input_dict"), group
    )
    reduced = {}
    for key in sorted_keys(shares):
        if missing := [rank for rank in range(world_size) if rank not in shares[key]]:
            raise ValueError(f"input_dict has no key {key!r} on rank(s) {missing}")
        result = _reduce(key, shares[key], average)
        reduced[key] = _as_tensor(result, shares[key], input_dict[key])
    return reduced


def dist_all_gather_dict_avg(
    dict_obj: Mapping[Any, Any],
    world_size: int | None = None,
    rank: int | None = None,
    *,
    group: Group = None,
) -> dict[Any, Any]:
    """Average each key over the ranks that have it. Tensors stay tensors, and numbers numbers.

    ``world_size`` and ``rank`` come from the process group, and must agree with it if given.
    """
    if not is_enabled():
        return dict(dict_obj)

    def pack(values: Mapping[Any, Any]) -> dict[Any, _Share]:
        if world_size not in (None, get_world_size(group)) or rank not in (None, get_rank(group)):
            raise ValueError(
                f"got rank={rank} and world_size={world_size} "
                f"on rank {get_rank(group)} of {get_world_size(group)}"
            )
        return _pack("dict_obj", values)

    averages: dict[Any, Any] = {}
    for key, shares in _gather_shares("dist_all_gather_dict_avg", dict_obj, pack, group).items():
        mean = _reduce(key, shares, average=True)
        if any(share.dtype is not None for share in shares.values()):
            averages[key] = _as_tensor(mean, shares, dict_obj.get(key))
        else:
            averages[key] = mean if mean.ndim else mean.item()
    return averages


def gather_score(x: FloatOrTensor, n: FloatOrTensor, *, group: Group = None) -> FloatOrTensor:
    """Return the mean of ``x`` over ranks, weighted by ``n``, as a 0-d float32 tensor.

    With no process group, return ``x`` itself. If every ``n`` is 0 the mean is NaN.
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


def _pack(name: str, values: Mapping[Any, Any]) -> dict[Any, _Share]:
    if not isinstance(values, Mapping):
        raise TypeError(f"{name} must be a mapping, got {type(values).__name__}")
    shares = {}
    for key, value in values.items():
        array = _as_array(f"{name}[{key!r}]", value)
        if isinstance(value, torch.Tensor):
            shares[key] = _Share(array, value.dtype, value.device.type)
        else:
            shares[key] = _Share(array, None, None)
    return shares


def _gather_shares(
    call: str, values: Any, pack: Callable[[Any], dict[Any, _Share]], group: Group
) -> dict[Any, dict[int, _Share]]:
    """Return, for each key on any rank, the shares by rank."""
    device = None
    if isinstance(values, Mapping):  # Or else `pack` raises, on every rank.
        device = exchange_device(values.values())
        # Joining shards is a collective, so all ranks must go in one order.
        if sharded := [key for key, value in values.items() if is_dtensor(value)]:
            values = {**values, **{key: full_tensor(values[key]) for key in sorted_keys(sharded)}}
    by_key: dict[Any, dict[int, _Share]] = {}
    for rank, shares in enumerate(
        gather_results(lambda: pack(values), group, call=call, device=device)
    ):
        for key, share in shares.items():
            by_key.setdefault(key, {})[rank] = share
    return by_key


def _reduce(key: Any, shares: dict[int, _Share], average: bool) -> np.ndarray:
    shapes = {rank: share.array.shape for rank, share in shares.items()}
    if len(set(shapes.values())) > 1:
        raise ValueError(f"the shape of {key!r} differs by rank: {shapes}")
    stacked = np.stack([share.array for share in shares.values()])
    wide = np.int64 if stacked.dtype.kind in "biu" else np.promote_types(stacked.dtype, np.float64)
    with np.errstate(all="ignore"):  # Infinities give NaN without a warning, as in torch.
        total = stacked.sum(axis=0, dtype=wide)
        return np.asarray(total / len(shares) if average else total)


def _as_tensor(result: np.ndarray, shares: dict[int, _Share], own: Any) -> torch.Tensor:
    """Give a result the dtype of the ranks' tensors, and the device of this rank's."""
    wide = torch.from_numpy(result)
    dtypes = [share.dtype for share in shares.values() if share.dtype is not None]
    if not dtypes:
        return wide
    dtype = functools.reduce(torch.promote_types, dtypes)
    if not torch.can_cast(wide.dtype, dtype):  # A mean of integers, or a sum of bools.
        dtype = torch.get_default_dtype() if wide.is_floating_point() else wide.dtype
    elif wide.dtype == torch.int64 and not torch.equal(wide.to(dtype).long(), wide):
        dtype = torch.int64  # The sum outgrew its type.
    if isinstance(own, torch.Tensor):
        return wide.to(dtype).to(own.device)
    return wide.to(dtype).to(next(s.device_type for s in shares.values() if s.device_type))
