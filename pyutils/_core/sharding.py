"""Tensors and modules that FSDP2 has sharded."""

import operator
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyutils._core.torch_compat import GatheredGroup, dtensor_locals

_SHARDING = operator.attrgetter("device_mesh", "placements", "shape")


def is_dtensor(tensor: object) -> bool:
    return isinstance(tensor, _sharded_type())


def full_tensor(tensor: Any) -> Tensor:
    """Return ``tensor`` with its shards joined, which is a collective, or else as it is."""
    if not is_dtensor(tensor):
        return tensor
    # An offloaded shard goes back to its mesh's device first, since NCCL cannot gather on the CPU.
    if tensor.is_cpu:
        tensor = tensor.to(tensor.device_mesh.device_type)
    return tensor.full_tensor()


def sharded_modules(model: nn.Module) -> list[Any]:
    """The modules of ``model`` that ``fully_shard`` was applied to."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [m for m in model.modules() if isinstance(m, fsdp.FSDPModule)] if fsdp else []


def find_shards(
    tensors: Sequence[Tensor], groups: Sequence[GatheredGroup]
) -> tuple[tuple[Tensor, ...], list[GatheredGroup]]:
    """Put shards in place of FSDP2's gathered copies, and list the groups that hold any tensor."""
    keys = list(map(_memory, tensors))
    shards, owners = {}, []
    for group in groups:
        own = {_memory(tensor): pair[1] for pair in group.pairs for tensor in pair}
        if not own.keys().isdisjoint(keys):
            shards.update(own)
            owners.append(group)
    return tuple(map(shards.get, keys, tensors)), owners


def _memory(tensor: object) -> object:
    """What a parameter has in common with its ``data``. An empty shard has no address."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_nested:
        return None
    return dtensor_locals([tensor])[0].untyped_storage(), tensor.shape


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
        value = full_tensor(value)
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
