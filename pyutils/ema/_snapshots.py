"""The files of a post-hoc EMA's directory. docs/ema.md describes them."""

import itertools
import pickle
import re
import shutil
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyutils._core.atomic import make_directories, sync_directory
from pyutils._core.serialization import safe_torch_load, save_atomically
from pyutils._core.warnings import warn

FORMAT = 1
# Parameters with no average. Frozen ones are kept apart, as they are large and seldom change.
UNTRACKED_FILES = ("frozen.pt", "excluded.pt")
_NAME = re.compile(r"snapshot-(\d+(?:\.\d+)?(?:e[-+]\d+)?)-([0-9a-f]{8})\.pt")


class Snapshot(NamedTuple):
    """The checksum of its averages tells a snapshot from another run's of the same time."""

    time: float
    checksum: int

    @property
    def name(self) -> str:
        return f"snapshot-{repr(self.time).removesuffix('.0')}-{self.checksum:08x}.pt"


def list_snapshots(directory: Path) -> list[Snapshot]:
    """Oldest first."""
    matches = (_NAME.fullmatch(path.name) for path in directory.iterdir())
    return sorted(Snapshot(float(match[1]), int(match[2], 16)) for match in matches if match)


def checksum(tensor: Tensor, start: int = 0) -> int:
    if not tensor.numel():
        return start
    return zlib.crc32(tensor.contiguous().view(-1).view(torch.uint8).numpy().data, start)


def read(path: Path) -> dict[str, Any]:
    contents = safe_torch_load(path)
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise ValueError(f"{path} is not from PostHocEMA, or needs a newer pyutils")
    return contents


def peek(path: Path) -> dict[str, Any]:
    """Open a file without reading or verifying its tensors. A damaged one gives nothing."""
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=True)
    except (FileNotFoundError, RuntimeError, pickle.UnpicklingError):
        return {}


def add(
    directory: Path,
    history: Sequence[Snapshot],
    contents: Mapping[str, Any],
    untracked: Sequence[Mapping[str, Tensor]],
) -> None:
    """Write the last snapshot of ``history``, with the tensors for each of `UNTRACKED_FILES`."""
    make_directories(directory)
    _set_aside_others(directory, set(history))
    files = zip(UNTRACKED_FILES, untracked, strict=True)
    checksums = [_keep_current(directory / name, tensors) for name, tensors in files]
    header = {"format": FORMAT, "time": history[-1].time, "untracked": checksums}
    # Under one name, so that the next snapshot clears away whatever a kill leaves of this one.
    save_atomically({**header, **contents}, directory / "next.pt")
    shutil.move(directory / "next.pt", directory / history[-1].name)
    sync_directory(directory)


def _keep_current(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Write the tensors unless the file has them already, and return their checksums."""
    checksums = {name: checksum(tensor) for name, tensor in tensors.items()}
    stored = peek(path).get("checksums", {})
    if not checksums.items() <= stored.items():
        # What has since been unfrozen stays, since the earlier snapshots have no average of it.
        old = read(path)["tensors"] if stored.keys() - checksums.keys() else {}
        contents = {"tensors": {**old, **tensors}, "checksums": stored | checksums}
        save_atomically({"format": FORMAT, **contents}, path)
    return checksums


def _set_aside_others(directory: Path, own: Collection[Snapshot]) -> None:
    """Move the snapshots that are not ``own`` to a new subfolder, with all that they need."""
    snapshots = list_snapshots(directory)
    others = [snapshot for snapshot in snapshots if snapshot not in own]
    if not others:
        return
    folders = (directory / f"abandoned-{number}" for number in itertools.count(1))
    folder = next(folder for folder in folders if not folder.exists())
    make_directories(folder)
    untracked = [name for name in UNTRACKED_FILES if (directory / name).exists()]
    for name in untracked:
        shutil.copyfile(directory / name, folder / name)
    # Latest first, so that a kill leaves the beginning of one history.
    for snapshot in reversed(others):
        shutil.move(directory / snapshot.name, folder / snapshot.name)
    sync_directory(folder)
    sync_directory(directory)
    if len(others) == len(snapshots):  # They may be another model's.
        for name in untracked:
            (directory / name).unlink()
    warn(
        f"{len(others)} of the snapshots in {directory}, from time {others[0].time:g} on, do not "
        f"lead up to this run's averages. They have been moved to {folder.name}",
    )
