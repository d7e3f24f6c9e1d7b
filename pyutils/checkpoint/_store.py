"""How checkpoints come into a directory and leave it.

A checkpoint has its final name only while it is whole. It is built under another name, and is
renamed again before any file in it is deleted. Where directories cannot be renamed, a marker file
stands beside it in the meantime, and it is whole exactly while it has a manifest.
"""

import errno
import functools
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pyutils._core.atomic import make_directories, move_file, sync_directory, try_rename
from pyutils._core.serialization import DamagedCheckpointError
from pyutils._core.warnings import warn
from pyutils.checkpoint._catalog import (
    UNFINISHED,
    Entry,
    best_first,
    list_directory,
    resolve_retention,
)
from pyutils.checkpoint._format import (
    MANIFEST,
    Best,
    Manifest,
    NewerFormatError,
    Retention,
    create_file,
    has_manifest,
    why_file_is_refused,
)
from pyutils.checkpoint._lock import DirectoryLock, lock_directory

_PARTIAL, _REMOVED = ".partial", ".removed"
# An empty file in a checkpoint that failed verification, so that later runs keep it too.
_DAMAGED = "damaged"
# An empty file in a new checkpoint. A bucket shows other machines no directory without a file.
_STARTED = "started"
_OUR_FILE = re.compile(r"manifest\.json|started|rank-\d+\.pt|\.metadata(\.tmp)?|__\d+_0\.distcp")

# The runs that this process has saved or restored, as (directory, run).
_known_runs: set[tuple[str, int]] = set()


class Store:
    """A directory of checkpoints, with the retention options that were given. Used on rank 0."""

    def __init__(self, directory: Path, given: Mapping[str, Any]) -> None:
        self.directory, self.given = directory, given
        self.run: int | None = None
        self._lock: DirectoryLock | None = None
        self._can_rename = True
        self._suspect: set[Path] = set()
        self._manifests: dict[Entry, Manifest | None] = {}
        self._loads_safely: dict[Entry, bool] = {}
        # Of the checkpoint that `begin` last started.
        self._new: Entry
        self._new_run: int
        self._retention: Retention

    def join(self, run: int) -> None:
        """Continue ``run``, whose checkpoints later saves then supersede."""
        self.run = run
        _known_runs.add((os.path.realpath(self.directory), run))

    def note_verification(self, path: Path, error: Exception | None) -> None:
        """Keep a checkpoint that failed verification. A read error says nothing to later runs."""
        (self._suspect.discard if error is None else self._suspect.add)(path)
        with suppress(OSError):  # A reader may have no right to write.
            if isinstance(error, DamagedCheckpointError):
                (path / _DAMAGED).touch()
            elif error is None and (path / _DAMAGED).exists():
                (path / _DAMAGED).unlink()

    def begin(self, step: int, world_size: int) -> str:
        """Clear away leftovers, and return the name of a directory to write into."""
        make_directories(self.directory)
        with self._locked() as lock:
            lock.in_progress.pop(self, None)
            finished, leftovers = list_directory(self.directory)
            self._clear(leftovers, lock)
            serial = max((entry.serial for entry in finished[:1] + leftovers), default=0) + 1
            path = self.directory / f"save-{serial:06}-step-{step}"
            self._new = Entry(serial, step, path)
            self._choose_run_and_retention(finished)
            lock.in_progress[self] = path.name
            if self._can_rename:
                path = path.with_suffix(_PARTIAL)
            else:
                _mark_unfinished(path)
            os.mkdir(path)
            if world_size > 1:
                _touch(path / _STARTED)
            return path.name

    def commit(self, name: str, manifest: Manifest, loads_safely: bool) -> None:
        """Turn a directory whose files are synced into a finished checkpoint, and prune."""
        manifest = replace(manifest, run=self._new_run, retention=self._retention)
        path, final = self.directory / name, self._new.path
        if manifest.world_size > 1:
            with suppress(OSError):  # A bucket may be mounted without the right to delete.
                os.unlink(path / _STARTED)
        if path == final:  # The manifest is then the commit.
            sync_directory(path)
        manifest.write(path)
        sync_directory(path)
        with self._locked() as lock:
            self.join(manifest.run)
            if path != final and not try_rename(path, final):
                self._can_rename = False
                _move_file_by_file(path, final, manifest)
            sync_directory(self.directory)
            lock.in_progress.pop(self, None)
            self._manifests[self._new], self._loads_safely[self._new] = manifest, loads_safely
            if not self._can_rename:
                self.clean_up()
            try:
                for entry in reversed(self._superseded(manifest)):
                    self._remove(entry)
            except OSError as error:
                warn(f"Step {manifest.step} is saved, but an old checkpoint remains: {error}")

    def clean_up(self) -> None:
        """Delete what is unfinished. What cannot go now is tried again at the next save."""
        if (lock := self._lock) is not None and lock.is_held:
            with lock.mutex, suppress(OSError):
                lock.in_progress.pop(self, None)
                self._clear(list_directory(self.directory).leftovers, lock)

    def unlock(self) -> None:
        self._lock = None

    @contextmanager
    def _locked(self) -> Iterator[DirectoryLock]:
        self._lock = lock_directory(self.directory)
        with self._lock.mutex:
            yield self._lock

    def _choose_run_and_retention(self, finished: list[Entry]) -> None:
        newest = None
        for entry in finished:
            with suppress(DamagedCheckpointError, NewerFormatError):
                newest = Manifest.read(entry.path)
                break
        self._retention = resolve_retention(finished, newest, self.given)
        if finished and not (newest and newest.retention) and "keep" not in self.given:
            warn(f"{self.directory} does not record how many checkpoints to keep, so all stay.")
        self._new_run = self._new.serial if self.run is None else self.run
        # A script may make a new Checkpointer for each save.
        if self.run is None and newest is not None and newest.step < self._new.step:
            is_known = (os.path.realpath(self.directory), newest.run) in _known_runs
            self._new_run = newest.run if is_known else self._new_run

    def _superseded(self, new: Manifest) -> list[Entry]:
        """Return what ``new`` makes needless, newest first. Reads as few manifests as it can.

        Whatever is damaged, unreadable, of another run, of a later step, of format 1, or holds an
        object that ``new`` lacks, is never deleted and does not count towards ``keep``.
        """
        keep, keep_every = self._retention.keep, self._retention.keep_every
        entries = [e for e in list_directory(self.directory).finished if e.serial >= new.run]
        sound = functools.cache(lambda entry: self._manifest_if_sound(entry.path, new.run))
        saves_of_step = Counter(entry.step for entry in entries)
        kept_steps: set[int] = set()
        unwanted = []
        for entry in (entry for entry in entries if entry.step <= new.step):
            is_counted = keep is not None and len(kept_steps) < keep
            is_milestone = keep is None or (keep_every is not None and entry.step % keep_every == 0)
            if is_milestone and not is_counted and saves_of_step[entry.step] == 1:
                continue
            old = sound(entry)
            if old is None or old.retention is None or not set(old.objects) <= set(new.objects):
                continue
            if (is_counted or is_milestone) and entry.step not in kept_steps:
                kept_steps.add(entry.step)
            else:
                unwanted.append(entry)
        if not unwanted:
            return []

        self._manifests = {entry: self._manifests.get(entry) or sound(entry) for entry in entries}
        best = self._retention.best
        directions: list[Best] = [best] if best else ["min", "max"]
        spared = [
            next(filter(sound, best_first(self._manifests.items(), direction)), None)
            for direction in directions
        ]
        for entry in filter(sound, entries):  # The last that safe loading is known to take.
            with suppress(OSError, RuntimeError, ValueError):
                if not self._is_loadable(entry, sound(entry)):
                    continue
            spared.append(entry)
            if self._loads_safely.get(entry):
                break
        return [entry for entry in unwanted if entry not in spared]

    def _manifest_if_sound(self, path: Path, run: int) -> Any:
        with suppress(DamagedCheckpointError, NewerFormatError, OSError):
            if not (path in self._suspect or path.is_symlink() or _DAMAGED in os.listdir(path)):
                return manifest if (manifest := Manifest.read(path)).run == run else None
        return None

    def _is_loadable(self, entry: Entry, manifest: Manifest) -> bool:
        if entry not in self._loads_safely:
            refusals = (why_file_is_refused(entry.path / name) for name in manifest.files)
            self._loads_safely[entry] = not any(refusals)
        return self._loads_safely[entry]

    def _remove(self, entry: Entry) -> None:
        self._loads_safely.pop(entry, None)
        if self._can_rename and try_rename(entry.path, entry.path.with_suffix(_REMOVED)):
            sync_directory(self.directory)
            _delete(entry.path.with_suffix(_REMOVED))
        else:
            _mark_unfinished(entry.path)
            os.unlink(entry.path / MANIFEST)
            _delete(entry.path)
            _unmark(entry.path)

    def _clear(self, leftovers: list[Entry], lock: DirectoryLock) -> None:
        # By name, so that a marker comes after its directory.
        for path in sorted(entry.path for entry in leftovers):
            if path.stem not in lock.in_progress.values():
                with suppress(OSError):
                    if path.suffix == UNFINISHED:
                        _unmark(path.with_suffix(""))
                    else:
                        _delete(path)


def _move_file_by_file(source: Path, target: Path, manifest: Manifest) -> None:
    _mark_unfinished(target)
    os.mkdir(target)
    for name in manifest.files:
        move_file(source / name, target / name)
    sync_directory(target)
    manifest.write(target)
    sync_directory(target)


def _touch(path: Path) -> None:
    # Synced, because Mountpoint for S3 uploads an empty file only some time after it is closed.
    with suppress(FileExistsError), create_file(path, {}):
        pass


def _mark_unfinished(path: Path) -> None:
    _touch(path.with_suffix(UNFINISHED))
    sync_directory(path.parent)


def _unmark(path: Path) -> None:
    """Remove the marker, unless what it marks would then look like a damaged checkpoint."""
    if has_manifest(path) or path.name not in os.listdir(path.parent):
        os.unlink(path.with_suffix(UNFINISHED))


def _delete(directory: Path) -> None:
    """Delete our files, and then the directory unless somebody has put something in it."""
    if directory.is_symlink():
        return
    for name in filter(_OUR_FILE.fullmatch, os.listdir(directory)):
        os.unlink(directory / name)
    try:
        os.rmdir(directory)
    except OSError as error:
        # A bucket drops a directory with its last file, and may refuse to remove one.
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT, errno.EPERM):
            raise
