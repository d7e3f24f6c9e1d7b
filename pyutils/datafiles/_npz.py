"""Writing an NPZ archive one array at a time."""

import errno
import os
import re
import shutil
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np

from pyutils._core.atomic import Replacement, errors_naming, move_file, whole_copy
from pyutils._core.checks import check_choice
from pyutils._core.paths import StrPath, as_path

_POSITIONAL_NAME = re.compile(r"arr_([0-9]+)\.npy")


class IncrementalNPZ:
    """An ``.npz`` file that arrays are added to as they are made, for ``np.load`` to read.

    A path changes only on `close`, and then atomically. It takes one writer at a time.

    Args:
        file: A path or a binary file object. A ``str`` gains the ``.npz`` suffix.
        mode: ``"a"`` keeps the arrays already there, and ``"w"`` drops them.

    Example:
        >>> with pyutils.IncrementalNPZ("features") as writer:
        ...     writer.savez(cat=torch.ones(3))
    """

    def __init__(self, file: StrPath | IO[bytes], mode: Literal["a", "w"] = "a") -> None:
        check_choice("mode", mode, ("a", "w"))
        if isinstance(file, str) and not file.endswith(".npz"):
            file += ".npz"
        if isinstance(file, (str, os.PathLike)):
            file = as_path(file, "file")
        self._path = file if isinstance(file, (str, os.PathLike)) else None
        with ExitStack() as stack:
            if isinstance(file, (str, os.PathLike)):
                stack.enter_context(errors_naming(file))
                stream = stack.enter_context(_replacing(Path(file), keep=mode == "a"))
            else:
                stream = _checked_stream(file)
                if mode == "w" and stream.seekable():
                    stream.truncate(0)
            # zipfile takes what it cannot read for a preamble, and starts a new archive behind it.
            names = _saved_names(stream, file) if stream.seekable() else []
            mode = "a" if stream.seekable() else "w"
            self.zip = self.zipfile_factory(stream, mode=mode, compression=zipfile.ZIP_STORED)
            if self.zip.namelist() != names:
                self.zip.fp = None  # or closing it would write an empty table over theirs
                raise OSError(errno.EIO, "The arrays that are already there could not be read")
            stack.callback(_finish_archive, self.zip)
            # Like a file, a writer that is dropped without being closed keeps what it was given.
            self._close = weakref.finalize(self, _close_in_owner, stack.pop_all(), os.getpid())
        numbered = filter(None, map(_POSITIONAL_NAME.fullmatch, names))
        self._next_number = max((int(match[1]) + 1 for match in numbered), default=0)

    def zipfile_factory(self, *args: Any, **kwargs: Any) -> zipfile.ZipFile:
        """Open the archive, with no 4 GB limit."""
        return zipfile.ZipFile(*args, **{**kwargs, "allowZip64": True})

    def savez(self, /, *args: Any, **kwds: Any) -> None:
        """Add arrays: keywords under their names, positionals as ``arr_0``, ``arr_1``, ...

        A name that the archive already has raises `ValueError`, and nothing is added.
        """
        if not self._close.alive:
            raise ValueError("cannot add arrays to an IncrementalNPZ that is closed")
        arrays = dict(kwds)
        number = self._next_number
        for value in args:
            while f"arr_{number}.npy" in self.zip.NameToInfo:
                number += 1
            if f"arr_{number}" in kwds:
                raise ValueError(f"the keyword arr_{number} is also a positional array's name")
            arrays[f"arr_{number}"] = value
            number += 1
        for key in kwds:
            if "\0" in key:
                raise ValueError(f"a zip file cannot hold the key {key!r}")
            if f"{key}.npy" in self.zip.NameToInfo:
                raise ValueError(
                    f"the archive already has an array {key!r}. Give each array its own name, "
                    'or pass mode="w" to drop those of an earlier run.'
                )
        for key, value in arrays.items():
            self._write(key, np.asanyarray(value))
        self._next_number = number

    def close(self) -> None:
        """Finish the archive and put it in place. A file object is left open."""
        self._close()

    def __enter__(self) -> "IncrementalNPZ":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _write(self, key: str, array: np.ndarray) -> None:
        name = f"{key}.npy"
        try:
            with (
                nullcontext() if self._path is None else errors_naming(self._path),
                self.zip.open(name, "w", force_zip64=True) as entry,
            ):
                np.lib.format.write_array(entry, array)
        except BaseException:
            self.zip.NameToInfo.pop(name, None)  # zipfile lists even a half-written entry.
            raise


@contextmanager
def _replacing(path: Path, keep: bool) -> Iterator[IO[bytes]]:
    """Open the next contents of ``path``, and never put them over another writer's."""
    with Replacement(path) as replacement:
        if replacement.has_rival():
            raise RuntimeError(
                f"another IncrementalNPZ is writing {path}: close it, or give each its own file"
            )
        before = _version(path)
        if keep and before is not None:
            copy = whole_copy(path)
            with open(copy if copy and not zipfile.is_zipfile(path) else path, "rb") as old:
                shutil.copyfileobj(old, replacement.file)
        yield replacement.file
        if _version(path) not in (before, None):  # Not every file system has locks.
            spare = path.with_suffix(f".{os.urandom(4).hex()}.npz")
            replacement.file.close()
            move_file(replacement.path, spare)
            raise RuntimeError(f"another writer has changed {path}, so these arrays are in {spare}")


def _version(path: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        return (status := path.stat()).st_size, status.st_mtime_ns
    return None


def _checked_stream(file: IO[bytes]) -> IO[bytes]:
    if not hasattr(file, "write"):
        raise TypeError(f"file must be a path or a binary file, got {file!r}")
    mode = getattr(file, "mode", None)
    if isinstance(mode, str) and ("a" in mode or "b" not in mode or not file.writable()):
        # In append mode the system ignores seeks, so a zip's headers would land at its end.
        raise ValueError(f"file must be opened with mode 'wb', 'w+b' or 'r+b', got {mode!r}")
    return file


def _saved_names(stream: IO[bytes], file: object) -> list[str]:
    stream.seek(0, os.SEEK_END)
    if stream.tell() == 0:
        return []
    try:
        with zipfile.ZipFile(stream) as archive:
            return archive.namelist()
    except zipfile.BadZipFile as error:
        if isinstance(error.__context__, OSError):  # zipfile reports a failed read as damage
            raise error.__context__ from None
        raise ValueError(f"file {file} is not a whole zip archive: {error}") from None


def _finish_archive(archive: zipfile.ZipFile) -> None:
    # Half-written arrays stay in the file, but out of its table of contents.
    archive.filelist = list(archive.NameToInfo.values())
    archive.close()


def _close_in_owner(stack: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must not finish its parent's archive.
        stack.close()
