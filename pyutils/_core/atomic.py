"""The package's one way to write a file: beside the target, then fsync, rename, fsync."""

import errno
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal

from pyutils._core.paths import StrPath

if sys.platform != "win32":
    import fcntl

# How mounted buckets refuse a rename. gcsfuse says EMFILE for a directory.
_NO_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EMFILE, errno.EXDEV, errno.EPERM)
# Where a file must be copied into place, an empty file with this suffix marks the source as whole.
_WHOLE = ".whole"


class Replacement:
    """The next contents of ``target``, which stays as it is until `commit`.

    Write to ``file``, or let a library write to `path_for_library`. As a context manager it
    commits on success and discards on any exception.
    """

    def __init__(self, target: StrPath) -> None:
        self._name = os.fspath(target)
        self._target = Path(os.path.realpath(target))
        try:
            self._old = _status_if_writable(self._name)
            self._old_marks = _siblings(self._target, _WHOLE)
            _remove_abandoned(self._target)
            self.path, self.file = _create_sibling(self._target)
        except OSError as error:
            error.filename = self._name  # The sibling's name would mean nothing to the caller.
            raise
        self._contents = self.path
        if self._old is not None:
            _copy_permissions(self._old, self.path)

    def path_for_library(self) -> Path:
        """Return an empty file for a library to write by name, to commit instead of ``file``."""
        # It is not the locked file, because on SMB mounts a lock shuts out other descriptors.
        self._contents = self.path.with_suffix(".writing")
        self._contents.touch()
        _copy_permissions(self.path.stat(), self._contents)
        return self._contents

    def has_rival(self) -> bool:
        """Whether another live writer is replacing the same target."""
        return _remove_abandoned(self._target, own=self.path)

    def commit(self) -> None:
        """Make the new contents durable and put them in place."""
        try:
            with errors_naming(self._name):
                if self._contents == self.path:
                    sync_file(self.file)
                else:
                    # The library may have renamed a private file of its own onto the path.
                    _copy_permissions(self.path.stat(), self._contents)
                    with open(self._contents, "r+b" if sys.platform == "win32" else "rb") as file:
                        sync_file(file)
                if sys.platform == "win32":
                    self.file.close()  # Windows cannot rename an open file.
                if not try_rename(self._contents, self._target):
                    self._copy_into_place()
                self.file.close()
                sync_directory(self._target.parent)
                for mark in self._old_marks:
                    mark.unlink(missing_ok=True)
                    mark.with_suffix("").unlink(missing_ok=True)
        finally:
            self.discard()

    def discard(self) -> None:
        """Drop the new contents. Never raises, since another error is usually on its way."""
        with suppress(OSError):
            self.file.close()
        for path in (self._contents, self.path):
            if os.path.lexists(path) and not os.path.lexists(f"{path}{_WHOLE}"):
                with suppress(OSError):
                    os.unlink(path)

    def _copy_into_place(self) -> None:
        self.file.close()  # A bucket lets a file be read only once it is closed.
        mark = Path(f"{self._contents}{_WHOLE}")
        mark.touch()
        try:
            _copy(self._contents, self._target, "wb")
        except OSError as error:
            error.strerror = f"{error.strerror}; the new contents are in {self._contents}"
            raise
        self._old_marks.append(mark)

    def __enter__(self) -> "Replacement":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.commit()
        else:
            self.discard()


@contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """Open ``path`` for writing, so that it ends up as the old file or the new one, whole."""
    with errors_naming(path):
        if os.path.exists(path) and not os.path.isfile(path):
            # A device or a pipe has no contents to keep, and must not be replaced by a file.
            with open(path, "wb") as stream:
                yield stream
        else:
            with Replacement(path) as replacement:
                yield replacement.file


def whole_copy(path: StrPath) -> Path | None:
    """Return the contents that a failed writer was copying over ``path``, if it left any."""
    copies = [mark.with_suffix("") for mark in _siblings(Path(os.path.realpath(path)), _WHOLE)]
    return max(copies, key=os.path.getmtime, default=None)


@contextmanager
def errors_naming(path: StrPath) -> Iterator[None]:
    """Add ``path`` to errors from ``write`` and ``fsync``, which know only a descriptor."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = os.fspath(path)
        raise


def try_rename(source: Path, target: Path) -> bool:
    """Rename, or return False on a file system that has no such operation."""
    try:
        (os.rename if source.is_dir() else os.replace)(source, target)
    except OSError as error:
        if error.errno not in _NO_RENAME:
            raise
        return False
    return True


def move_file(source: Path, target: Path) -> None:
    """Give a synced file a name that is free, by copying it if it cannot be renamed."""
    if not try_rename(source, target):
        _copy(source, target, "xb")
        with suppress(OSError):
            os.unlink(source)


def _copy(source: Path, target: Path, mode: Literal["wb", "xb"]) -> None:
    with errors_naming(target), open(source, "rb") as old, open(target, mode) as new:
        shutil.copyfileobj(old, new)
        sync_file(new)


def sync_file(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync_directory(directory: Path) -> None:
    """Make the directory's entries durable, where the system has a way to."""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
    except PermissionError:  # On Windows, and in a directory that may be written but not read.
        return
    try:
        with errors_naming(directory):
            os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


def make_directories(directory: Path) -> None:
    """Create a directory and its parents so that they outlast a power cut."""
    if not directory.is_dir():
        make_directories(directory.parent)
        directory.mkdir(exist_ok=True)
        sync_directory(directory.parent)


def _status_if_writable(path: str) -> os.stat_result | None:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file")
    if not os.access(path, os.W_OK):  # A rename would ignore the file's write protection.
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    return status


def _copy_permissions(old: os.stat_result, path: Path) -> None:
    # Only root may give a file away, and some file systems have no modes at all.
    if sys.platform != "win32":
        for owner in (-1, old.st_uid):
            with suppress(OSError):
                os.chown(path, owner, old.st_gid)
    with suppress(OSError):
        os.chmod(path, stat.S_IMODE(old.st_mode))


def _sibling_prefix(target: Path) -> str:
    # Shortened so that the sibling's name still fits in 255 bytes.
    return f".{os.fsencode(target.name)[:200].decode(errors='ignore')}."


def _siblings(target: Path, suffix: str) -> list[Path]:
    pattern = re.compile(re.escape(_sibling_prefix(target)) + r"[0-9a-f]{16}[.a-z]*")
    with suppress(OSError):
        names = filter(pattern.fullmatch, os.listdir(target.parent))
        return [target.with_name(name) for name in names if name.endswith(suffix)]
    return []


def _create_sibling(target: Path) -> tuple[Path, BinaryIO]:
    """Create and lock a file. The lock dies with the process, which marks it as abandoned."""
    while True:
        path = target.with_name(f"{_sibling_prefix(target)}{os.urandom(8).hex()}.partial")
        file = open(path, "x+b")  # noqa: SIM115
        with suppress(OSError):
            _lock(file, wait=True)
        if path.exists():  # Else another writer took it for abandoned before it was locked.
            return path, file
        file.close()


def _remove_abandoned(target: Path, own: Path | None = None) -> bool:
    """Remove what killed writers of ``target`` left unfinished. Return whether any is alive."""
    is_alive = False
    for sibling in (path for path in _siblings(target, ".partial") if path != own):
        with suppress(OSError), open(sibling, "r+b") as file:
            try:
                _lock(file, wait=False)
            except BlockingIOError:
                is_alive = True
                continue
            for path in (sibling.with_suffix(".writing"), sibling):
                if not os.path.lexists(f"{path}{_WHOLE}"):
                    path.unlink(missing_ok=True)
    return is_alive


def _lock(file: BinaryIO, *, wait: bool) -> None:
    if sys.platform == "win32":
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))
    fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
