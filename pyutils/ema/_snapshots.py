"""The files of a post-hoc EMA's directory. docs/ema.md describes them."""

import hashlib
import itertools
import pickle
import re
import shutil
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyutils._core.atomic import make_directories, sync_directory
from pyutils._core.checks import abbreviate
from pyutils._core.serialization import load, safe_torch_load, save_atomically
from pyutils._core.warnings import warn

FORMAT = 2
_NAME = re.compile(r"snapshot-(\d+(?:\.\d+)?(?:e[-+]\d+)?)-([0-9a-f]{8})\.pt")

# For each parameter with no average, the file that holds it and its checksum.
Untracked = dict[str, tuple[str, int]]


class Snapshot(NamedTuple):
    """The checksum of its averages tells a snapshot from another run's of the same time."""

    time: float
    checksum: int

    @property
    def name(self) -> str:
        return f"snapshot-{repr(self.time).removesuffix('.0')}-{self.checksum:08x}.pt"


def list_snapshots(directory: Path, pattern: str = "*") -> dict[Snapshot, Path]:
    """Oldest first."""
    matches = ((_NAME.fullmatch(path.name), path) for path in directory.glob(pattern))
    return dict(sorted((Snapshot(float(m[1]), int(m[2], 16)), path) for m, path in matches if m))


def list_abandoned(directory: Path) -> dict[Snapshot, Path]:
    return list_snapshots(directory, "abandoned-*/*")


def checksum(tensor: Tensor, start: int = 0) -> int:
    if not tensor.numel():
        return start
    return zlib.crc32(tensor.contiguous().view(-1).view(torch.uint8).numpy().data, start)


def read(path: Path) -> dict[str, Any]:
    contents = safe_torch_load(path)
    if not isinstance(contents, dict) or contents.get("format") not in (1, FORMAT):
        raise ValueError(f"{path} is not from PostHocEMA, or needs a newer pyutils")
    if contents["format"] == 1 and "untracked" in contents:
        files = zip(("frozen.pt", "excluded.pt"), contents["untracked"], strict=True)
        contents["untracked"] = {n: (file, c) for file, sums in files for n, c in sums.items()}
    return contents


def peek(path: Path) -> dict[str, Any]:
    """Open a file without reading or verifying its tensors. A damaged one gives nothing."""
    try:
        return load(path, check_crcs=False, mmap=True)
    except (FileNotFoundError, RuntimeError, pickle.UnpicklingError):
        return {}


def read_untracked(directory: Path, untracked: Untracked) -> dict[str, Tensor]:
    """Read parameters with no average, as the snapshot that lists them saw them."""
    tensors: dict[str, Tensor] = {}
    for file in sorted({file for file, _ in untracked.values()}):
        wanted = {name: value for name, (place, value) in untracked.items() if place == file}
        # Abandoned snapshots share their parent's files. Those of format 1 were given copies.
        for path in (directory / file, directory.parent / file, *directory.glob(f"*/{file}")):
            if wanted.items() <= peek(path).get("checksums", {}).items():
                stored = read(path)["tensors"]
                tensors |= {name: stored[name] for name in wanted}
                break
        else:
            raise ValueError(
                f"{directory / file} is missing or damaged, or no longer holds the values that "
                f"{abbreviate(wanted)} had at that time"
            )
    return tensors


def add(
    directory: Path,
    history: Sequence[Snapshot],
    contents: Mapping[str, Any],
    untracked: Mapping[str, Tensor],
) -> None:
    """Write the last snapshot of ``history``, and leave only that history in ``directory``."""
    make_directories(directory)
    present = list_snapshots(directory)
    previous = peek(present[max(present)]) if present else {}
    known = previous["untracked"] if previous.get("format") == FORMAT else {}
    header: dict[str, Any] = {"format": FORMAT, "time": history[-1].time}
    header["untracked"] = _write_untracked(directory, untracked, known)
    _set_aside(directory, sorted(present.keys() - set(history)))
    if absent := set(history[:-1]) - present.keys():
        for snapshot, path in list_abandoned(directory).items():
            if snapshot in absent:  # The run has come back to this branch.
                shutil.move(path, directory / snapshot.name)
    # Under one name, so that the next snapshot clears away whatever a kill leaves of this one.
    save_atomically({**header, **contents}, directory / "next.pt")
    shutil.move(directory / "next.pt", directory / history[-1].name)
    sync_directory(directory)


def _write_untracked(directory: Path, tensors: Mapping[str, Tensor], known: Untracked) -> Untracked:
    """Write those of the tensors that are not among the ``known``, and say where they all are."""
    sums = {n: checksum(t, zlib.crc32(f"{t.dtype}{t.shape}".encode())) for n, t in tensors.items()}
    kept = {
        name: (file, value)
        for name, (file, value) in known.items()
        if sums.get(name) == value and (directory / file).exists()
    }
    new = {name: value for name, value in sums.items() if name not in kept}
    file = f"untracked-{hashlib.sha256(repr(new).encode()).hexdigest()[:16]}.pt"
    if new:
        contents = {"tensors": {name: tensors[name] for name in new}, "checksums": new}
        save_atomically({"format": FORMAT, **contents}, directory / file)
    return kept | {name: (file, value) for name, value in new.items()}


def _set_aside(directory: Path, snapshots: Sequence[Snapshot]) -> None:
    if not snapshots:
        return
    folders = (directory / f"abandoned-{number}" for number in itertools.count(1))
    folder = next(folder for folder in folders if not folder.exists())
    make_directories(folder)
    # Latest first, so that a kill leaves the beginning of one history.
    for snapshot in reversed(snapshots):
        shutil.move(directory / snapshot.name, folder / snapshot.name)
    sync_directory(folder)
    sync_directory(directory)
    warn(
        f"{len(snapshots)} of the snapshots in {directory}, from time {snapshots[0].time:g} on, "
        f"do not lead up to this run's averages. They have been moved to {folder.name}",
    )
