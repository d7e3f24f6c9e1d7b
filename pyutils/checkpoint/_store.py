"""The directory of a `Checkpointer`: which checkpoints exist, and how they come and go.

A checkpoint has its final name only while it is whole. It is built under another name, and is
renamed again before any file in it is deleted.
"""

import errno
import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from pyutils._core.atomic import make_directories, sync_directory
from pyutils.checkpoint._manifest import Manifest, NewerFormatError
from pyutils.checkpoint._serialization import DamagedCheckpointError

_OUR_DIRECTORY = re.compile(r"save-([0-9]+)-step-([0-9]+)(\.partial|\.removed)?")
_OUR_FILE = re.compile(r"manifest\.json|rank-[0-9]+\.pt|\.metadata(\.tmp)?|__[0-9]+_0\.distcp")


class _Entry(NamedTuple):
    # Age goes by `serial`, because steps go back when a run resumes from an earlier checkpoint.
    serial: int
    step: int
    name: str
    finished: bool


class Store:
    def __init__(self, directory: Path, keep: int | None, best: Literal["min", "max"]) -> None:
        self.directory = directory
        self._keep = keep
        self._sign = 1 if best == "min" else -1

    def candidates(self, which: int | str | None) -> list[str]:
        """Return the checkpoints to try for the newest, the best or a step, in order."""
        entries = [entry for entry in self._entries() if entry.finished]
        if which is None:
            return [entry.name for entry in entries]
        if which == "best":
            metrics, unreadable = {}, []
            for entry in entries:
                try:
                    metrics[entry] = Manifest.read(self.directory / entry.name).metric
                except DamagedCheckpointError:
                    unreadable.append(entry)  # It may have been the best, so it must be reported.
            found = unreadable + self._best_first(metrics)
        else:
            found = [entry for entry in entries if entry.step == which]
        if not found:
            wanted = "that was saved with a metric" if which == "best" else f"of step {which}"
            steps = sorted({entry.step for entry in entries})
            raise FileNotFoundError(
                f"{self.directory} has no checkpoint {wanted}; its steps are {steps}"
            )
        return [entry.name for entry in found]

    def begin(self, step: int) -> str:
        """Clear away leftovers, and return the name of an empty directory to write into."""
        make_directories(self.directory)
        entries = self._entries()
        for entry in entries:
            if not entry.finished:
                self.discard(entry.name)
        serial = entries[0].serial + 1 if entries else 1
        name = f"save-{serial:06}-step-{step}.partial"
        os.mkdir(self.directory / name)
        return name

    def commit(self, name: str, manifest: Manifest) -> None:
        """Turn a directory whose files are synced into a finished checkpoint."""
        path = self.directory / name
        manifest.write(path)
        sync_directory(path)
        os.rename(path, path.with_suffix(""))
        sync_directory(self.directory)

    def discard(self, name: str) -> None:
        """Delete an unfinished directory. What cannot go now is tried again at the next save."""
        with suppress(OSError):
            _delete(self.directory / name)

    def prune(self, damaged: Collection[str]) -> None:
        """Remove all but the best and the newest. Damaged checkpoints fill no place."""
        metrics = {}
        for entry in self._entries():
            if entry.finished and not (self.directory / entry.name).is_symlink():
                # Without a manifest that this version can read, it is not ours to judge.
                with suppress(DamagedCheckpointError, NewerFormatError):
                    metrics[entry] = Manifest.read(self.directory / entry.name).metric
        sound = {entry: metric for entry, metric in metrics.items() if entry.name not in damaged}
        newest_of_step: dict[int, _Entry] = {}
        for entry in sound:
            newest_of_step.setdefault(entry.step, entry)
        kept = list(newest_of_step.values())[: self._keep] + self._best_first(sound)[:1]
        for entry in reversed(metrics):
            if entry not in kept:
                removed = self.directory / f"{entry.name}.removed"
                os.rename(self.directory / entry.name, removed)
                sync_directory(self.directory)
                _delete(removed)

    def _entries(self) -> list[_Entry]:
        """Return our subdirectories, newest first."""
        try:
            names = os.listdir(self.directory)
        except FileNotFoundError:
            return []
        entries = [
            _Entry(int(match[1]), int(match[2]), match[0], finished=match[3] is None)
            for match in map(_OUR_DIRECTORY.fullmatch, names)
            if match
        ]
        return sorted(entries, reverse=True)

    def _best_first(self, metrics: dict[_Entry, float | None]) -> list[_Entry]:
        """Rank the checkpoints that have a metric. The earlier one wins a tie."""
        scores = [(self._sign * m, entry) for entry, m in metrics.items() if m is not None]
        return [entry for _, entry in sorted(scores)]


def _delete(directory: Path) -> None:
    """Delete our files, and then the directory unless somebody has put something in it."""
    if directory.is_symlink():
        return
    for name in filter(_OUR_FILE.fullmatch, os.listdir(directory)):
        os.unlink(directory / name)
    try:
        os.rmdir(directory)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
