"""Tensors and modules that FSDP2 has sharded."""

import sys
from typing import Any

import torch
from torch import Tensor, nn


def is_sharded(tensor: object) -> bool:
    # Importing DTensor takes most of a second, and there can be none before someone has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def sharded_modules(model: nn.Module) -> list[Any]:
    """The modules of ``model`` that ``fully_shard`` was applied to."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [m for m in model.modules() if isinstance(m, fsdp.FSDPModule)] if fsdp else []


def whole(tensor: Any) -> Tensor:
    """Return ``tensor`` with its shards joined, which is a collective, or else as it is."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def sharded_like(value: Any, like: Any) -> Tensor:
    """Return ``value`` split across ranks as ``like`` is. Joining shards is a collective."""
    if is_sharded(value):
        if is_sharded(like) and _sharding(value) == _sharding(like):
            return value
        value = value.full_tensor()
    if not is_sharded(like):
        return value
    return torch.distributed.tensor.distribute_tensor(
        value.detach(), like.device_mesh, like.placements, src_data_rank=None
    )


def local_shards(destination: Any, source: Any) -> tuple[Tensor, Tensor]:
    """This rank's part of ``destination``, and the part of ``source`` that matches it."""
    source = sharded_like(source, destination)
    if is_sharded(destination):
        return destination._local_tensor, source._local_tensor
    return destination, source


def _sharding(tensor: Any) -> tuple[object, object]:
    return tensor.device_mesh, tensor.placements
