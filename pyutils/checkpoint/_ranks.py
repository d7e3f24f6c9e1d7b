"""What each rank writes into a checkpoint, and how it reads its part back."""

import zlib
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import torch

from pyutils._core.nested import KeyPath, leaves_by_path, map_by_path
from pyutils._core.sharding import is_sharded
from pyutils.checkpoint._manifest import FORMAT, Checksums, create_file
from pyutils.checkpoint._serialization import load
from pyutils.checkpoint._tree import is_dense, replace_leaves

Fingerprints = dict[KeyPath, Hashable]

_WORTH_SHARING = 1024


def rank_file(directory: Path, rank: int) -> Path:
    return directory / f"rank-{rank}.pt"


def fingerprint(states: Mapping[str, Any]) -> Fingerprints:
    """Identify tensors by content, since nothing else says which ones the ranks have in common."""
    return {
        path: (str(tensor.dtype), tuple(tensor.shape), tensor.stride(), _crc32(tensor))
        for path, tensor in leaves_by_path(states)
        if is_dense(tensor) and tensor.nbytes >= _WORTH_SHARING
    }


def _crc32(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def sharded_tensors(states: Mapping[str, Any]) -> dict[KeyPath, Any]:
    return {path: value for path, value in leaves_by_path(states) if is_sharded(value)}


def write_rank_file(
    path: Path, contents: dict[str, Any], shared: list[KeyPath], sharded: dict[str, KeyPath]
) -> Checksums:
    """Write ``contents``, less the tensors that are in rank 0's file or in the shards."""
    elsewhere = dict.fromkeys([*shared, *sharded.values()])
    objects = replace_leaves(contents["objects"], elsewhere)
    checksums: Checksums = {}
    with create_file(path, checksums) as file:
        places = {"shared": shared, "sharded": sharded}
        torch.save({"format": FORMAT, **contents, "objects": objects, **places}, file)
    return checksums


def read_rank_file(
    directory: Path, rank: int, objects: Mapping[str, Any], live_states: Mapping[str, Any]
) -> dict[str, Any]:
    """Read what a rank saved for ``objects``, with each tensor sharded as they now have it."""
    # The manifest's checksums cover more than the zip's own.
    contents = load(rank_file(directory, rank), check_crcs=False)
    if missing := [name for name in objects if name not in contents["objects"]]:
        raise ValueError(
            f"{directory} has no state for {missing}, only for {list(contents['objects'])}"
        )
    states = {name: contents["objects"][name] for name in objects}

    if shared := [path for path in contents["shared"] if path[0] in objects]:
        first = dict(leaves_by_path(load(rank_file(directory, 0), check_crcs=False)["objects"]))
        states = replace_leaves(states, {path: first[path] for path in shared})

    if contents["sharded"] or sharded_tensors(live_states) or _has_sharded_params(objects):
        from pyutils.checkpoint._sharded import Layouts, read_shards

        layouts = Layouts(objects, live_states)
        if not contents["sharded"]:
            states = map_by_path(layouts.distribute, states)
        elif keys := {key: path for key, path in contents["sharded"].items() if path[0] in objects}:
            states = replace_leaves(states, read_shards(keys, directory, layouts))
    return {**contents, "objects": states}


def _has_sharded_params(objects: Mapping[str, Any]) -> bool:
    optimizers = (item for item in objects.values() if isinstance(item, torch.optim.Optimizer))
    return any(sharded_tensors({"groups": item.param_groups}) for item in optimizers)
