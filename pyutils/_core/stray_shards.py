"""Finding DTensor shards in single files, where one rank's part could pass for the whole."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import nn

from pyutils._core.nested import leaves
from pyutils._core.ranks import get_rank, get_world_size
from pyutils._core.sharding import is_dtensor


def refuse_shards(value: Any, call: str) -> None:
    if next(_shards(value), None) is not None:
        raise ValueError(
            f"{call} would write only one rank's shards of these sharded tensors. Save them "
            "with a Checkpointer, or gather each with full_tensor() on every rank first."
        )


def refuse_foreign_shards(value: Any, source: object) -> None:
    for shard in _shards(value):
        # A mesh is pickled with the place of the rank that saved it.
        mesh = shard.device_mesh
        saved, own = mesh.get_coordinate(), (mesh.mesh == get_rank()).nonzero().tolist()
        if saved is None:
            continue
        split = [dim for dim, place in enumerate(shard.placements) if not place.is_replicate()]
        if not own or any(own[0][dim] != saved[dim] for dim in split):
            raise ValueError(
                f"{source} holds rank {int(mesh.mesh[tuple(saved)])}'s shards of sharded tensors, "
                f"and this is rank {get_rank()}. Save sharded state with a Checkpointer."
            )


def _shards(value: Any) -> Iterator[Any]:
    """Yield the DTensors in ``value`` of which other ranks hold other parts."""
    if get_world_size() == 1 or "torch.distributed.tensor" not in sys.modules:
        return
    with suppress(RecursionError):  # `torch.save` also takes containers that hold themselves.
        for leaf in leaves(value):
            for tensor in leaf.parameters() if isinstance(leaf, nn.Module) else [leaf]:
                if is_dtensor(tensor) and _is_split(tensor):
                    yield tensor


def _is_split(tensor: Any) -> bool:
    dimensions = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return any(size > 1 and not place.is_replicate() for size, place in dimensions)
