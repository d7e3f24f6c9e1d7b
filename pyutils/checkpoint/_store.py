"""How checkpoints come into a directory and leave it.

A checkpoint has its final name only while it is whole. It is built under another name, and is
renamed again before any file in it is deleted. Where directories cannot be renamed, a marker file
stands beside it in the meantime, and it is whole exactly while it has a manifest.
"""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pyutils._core.atomic import make_directories, move_file, sync_directory, try_rename
from pyutils.checkpoint._catalog import UNFINISHED, Entry, list_directory
from pyutils.checkpoint._lock import DirectoryLock, lock_directory
from pyutils.checkpoint._manifest import MANIFEST, Manifest, has_manifest
from pyutils.checkpoint._pruning import Policy

_PARTIAL, _REMOVED = ".partial", ".removed"
_OUR_FILE = re.compile(r"manifest\.json|rank-[0-9]+\.pt|\.metadata(\.tmp)?|__[0-9]+_0\.distcp")


class Store:
    """Only rank 0 calls its methods."""

    def __init__(self, directory: Path, policy: Policy) -> None:
        self.directory = directory
        self.policy = policy
        self._lock: DirectoryLock | None = None
        self._can_rename = True
        self._new: Entry  # What `begin` last started.

    def begin(self, step: int) -> str:
        """Clear away leftovers, and return the name of an empty directory to write into."""
        make_directories(self.directory)
        with self._turn() as lock:
            lock.in_progress.pop(self, None)
            finished, leftovers = list_directory(self.directory)
            self._clear(leftovers, lock)
            serial = max((entry.serial for entry in finished[:1] + leftovers), default=0) + 1
            self._new = Entry(serial, step, f"save-{serial:06}-step-{step}")
            lock.in_progress[self] = self._new.name
            path = self.directory / self._new.name
            if self._can_rename:
                path = path.with_suffix(_PARTIAL)
            else:
                _mark_unfinished(path)
            os.mkdir(path)
            return path.name

    def commit(self, name: str, manifest: Manifest, loads_safely: bool) -> None:
        """Turn a directory whose files are synced into a finished checkpoint."""
        path, final = self.directory / name, self.directory / self._new.name
        if path == final:  # The manifest is then the commit.
            sync_directory(path)
        manifest.write(path)
        sync_directory(path)
        with self._turn() as lock:
            if path != final and not try_rename(path, final):
                self._can_rename = False
                _move_file_by_file(path, final, manifest)
            sync_directory(self.directory)
            lock.in_progress.pop(self, None)
            self.policy.note_save(self._new, manifest.metric, loads_safely)
        if not self._can_rename:
            self.clean_up()

    def clean_up(self) -> None:
        """Delete what is unfinished. What cannot go now is tried again at the next save."""
        if (lock := self._lock) is not None and lock.is_held:
            with lock.turn, suppress(OSError):
                lock.in_progress.pop(self, None)
                self._clear(list_directory(self.directory).leftovers, lock)

    def prune(self) -> None:
        with self._turn():
            entries = list_directory(self.directory).finished
            for entry in reversed(self.policy.unwanted(self.directory, entries)):
                path = self.directory / entry.name
                self.policy.forget(entry)
                if self._can_rename and try_rename(path, path.with_suffix(_REMOVED)):
                    sync_directory(self.directory)
                    _delete(path.with_suffix(_REMOVED))
                else:
                    _mark_unfinished(path)
                    os.unlink(path / MANIFEST)
                    _delete(path)
                    _unmark(path)

    def unlock(self) -> None:
        self._lock = None

    @contextmanager
    def _turn(self) -> Iterator[DirectoryLock]:
        self._lock = lock_directory(self.directory)
        with self._lock.turn:
            yield self._lock

    def _clear(self, leftovers: list[Entry], lock: DirectoryLock) -> None:
        # By name, so that a marker comes after its directory.
        for path in sorted(self.directory / entry.name for entry in leftovers):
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


def _mark_unfinished(path: Path) -> None:
    with suppress(FileExistsError):
        open(path.with_suffix(UNFINISHED), "xb").close()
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
        # A bucket drops a directory with its last file.
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
            raise
