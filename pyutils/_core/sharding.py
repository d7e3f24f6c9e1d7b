"""Tensors and modules that FSDP2 has sharded."""

import operator
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_SHARDING = operator.attrgetter("device_mesh", "placements", "shape")


def is_dtensor(tensor: object) -> bool:
    return isinstance(tensor, _sharded_type())


def sharded_modules(model: nn.Module) -> list[Any]:
    """The modules of ``model`` that ``fully_shard`` was applied to."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [m for m in model.modules() if isinstance(m, fsdp.FSDPModule)] if fsdp else []


def full_tensor(tensor: Any) -> Tensor:
    """Return ``tensor`` with its shards joined, which is a collective, or else as it is."""
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def shardings(tensors: Iterable[object]) -> list[object]:
    """For each tensor, what decides this rank's part of it, or None if it is not sharded."""
    sharded_type = _sharded_type()
    return [_SHARDING(t) if isinstance(t, sharded_type) else None for t in tensors]


def sharded_alike(first: object, second: object) -> bool:
    """Whether neither is sharded, or this rank holds the same part of each."""
    return operator.eq(*shardings((first, second)))


def sharded_like(value: Any, like: Any) -> Tensor:
    """Return ``value`` split across ranks as ``like`` is. Joining shards is a collective."""
    if is_dtensor(value):
        if sharded_alike(value, like):
            return value
        value = value.full_tensor()
    if not is_dtensor(like):
        return value
    return torch.distributed.tensor.distribute_tensor(
        value.detach(), like.device_mesh, like.placements, src_data_rank=None
    )


@torch.no_grad()
def local_shards(destination: Any, source: Any) -> tuple[Tensor, Tensor]:
    """This rank's part of ``destination``, and the part of ``source`` that matches it."""
    source = sharded_like(source, destination)
    if is_dtensor(destination):
        return destination.to_local(), source.to_local()
    return destination, source


def _sharded_type() -> Any:
    # Importing DTensor takes most of a second, and there can be none before someone has.
    module = sys.modules.get("torch.distributed.tensor")
    return () if module is None else module.DTensor
