"""The ranks that share a checkpoint, and the file that each of them has in it."""

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from pyutils._core.nested import KeyPath, leaves_by_path, map_by_path
from pyutils._core.optimizers import is_zero
from pyutils._core.ranks import Group, gather_results
from pyutils._core.serialization import load
from pyutils._core.sharding import is_dtensor
from pyutils.checkpoint._manifest import FORMAT, Checksums, create_file
from pyutils.checkpoint._tree import replace_leaves

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """The ranks that make one call together. By default, this process alone."""

    rank: int = 0
    size: int = 1
    group: Group = None
    call: str = ""
    device: torch.device | None = None

    def each(self, step: Callable[[], T]) -> list[T]:
        """Return every rank's result. This is a barrier, and raises any rank's error on all."""
        if self.size == 1:
            return [step()]
        return gather_results(step, self.group, call=self.call, device=self.device)

    def first(self, step: Callable[[], T]) -> T:
        """Like `each`, for a step that only rank 0 takes."""
        results: list[Any] = self.each(lambda: step() if self.rank == 0 else None)
        return results[0]


def rank_file(directory: Path, rank: int) -> Path:
    return directory / f"rank-{rank}.pt"


def sharded_tensors(states: Mapping[str, Any]) -> dict[KeyPath, Any]:
    if "torch.distributed.tensor" not in sys.modules:
        return {}
    return {path: value for path, value in leaves_by_path(states) if is_dtensor(value)}


def write_rank_file(path: Path, contents: dict[str, Any], sharded: dict[str, KeyPath]) -> Checksums:
    """Write ``contents``, less the tensors that go into the shards."""
    objects = replace_leaves(contents["objects"], dict.fromkeys(sharded.values()))
    checksums: Checksums = {}
    with create_file(path, checksums) as file:
        torch.save({"format": FORMAT, **contents, "objects": objects, "sharded": sharded}, file)
    return checksums


def load_rank_file(directory: Path, rank: int, *, mmap: bool = False) -> dict[str, Any]:
    # The manifest's checksums cover more than the zip's own.
    return load(rank_file(directory, rank), check_crcs=False, mmap=mmap)


def check_has(contents: Mapping[str, Any], names: Iterable[str], directory: Path) -> None:
    if missing := [name for name in names if name not in contents["objects"]]:
        raise ValueError(
            f"{directory} has no state for {missing}, only for {list(contents['objects'])}"
        )


def read_states(
    directory: Path,
    saved_size: int,
    ranks: Ranks,
    objects: Mapping[str, Any],
    live_states: Mapping[str, Any],
) -> dict[str, Any]:
    """Read what this rank needs for ``objects``, with each tensor sharded as they now have it."""
    contents = load_rank_file(directory, ranks.rank if ranks.rank < saved_size else 0)
    check_has(contents, objects, directory)
    states = {name: contents["objects"][name] for name in objects}

    if shared := [path for path in contents["shared"] if path[0] in objects]:
        first = dict(leaves_by_path(load_rank_file(directory, 0)["objects"]))
        states = replace_leaves(states, {path: first[path] for path in shared})

    for name in objects.keys() & contents.get("partitioned", ()):
        if saved_size != ranks.size or not is_zero(objects[name]):
            whole: dict[int, Any] = {}
            for rank in range(saved_size):
                whole |= load_rank_file(directory, rank)["objects"][name]["state"]
            states[name]["state"] = whole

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
