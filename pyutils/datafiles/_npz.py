"""Writing an NPZ archive one array at a time."""

import errno
import os
import re
import shutil
import weakref
import zipfile
from contextlib import ExitStack, nullcontext, suppress
from typing import IO, Any, Literal

import numpy as np

from pyutils._core.atomic import Replacement, errors_naming
from pyutils._core.checks import check_choice
from pyutils._core.paths import StrPath, as_path
from pyutils._core.warnings import warn

_POSITIONAL_NAME = re.compile(r"arr_([0-9]+)\.npy")


class IncrementalNPZ:
    """An ``.npz`` file that arrays are added to as they are made, for ``np.load`` to read.

    ``file`` is a path or a binary file object; a ``str`` gains the ``.npz`` suffix. ``mode``
    ``"a"`` keeps the arrays already there, and ``"w"`` drops them. A path changes only on `close`,
    and then atomically.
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
                stream: IO[bytes] = stack.enter_context(Replacement(file)).file
                if mode == "a":
                    with suppress(FileNotFoundError), open(file, "rb") as old:
                        shutil.copyfileobj(old, stream)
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
        """Add arrays: keywords under their names, positionals as ``arr_0``, ``arr_1``, ..."""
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
        if "\0" in key:
            raise ValueError(f"a zip file cannot hold the key {key!r}")
        name = f"{key}.npy"
        index = self.zip.NameToInfo
        if name in index:
            warn(f"Replacing the array {key!r}, which was already saved")
        previous = index.pop(name, None)
        try:
            with (
                nullcontext() if self._path is None else errors_naming(self._path),
                self.zip.open(name, "w", force_zip64=True) as entry,
            ):
                np.lib.format.write_array(entry, array)
        except BaseException:
            # zipfile lists even a half-written entry.
            index.pop(name, None)
            if previous is not None:
                index[name] = previous
            raise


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
    # Replaced and half-written arrays stay in the file, but out of its table of contents.
    archive.filelist = list(archive.NameToInfo.values())
    archive.close()


def _close_in_owner(stack: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must not finish its parent's archive.
        stack.close()
