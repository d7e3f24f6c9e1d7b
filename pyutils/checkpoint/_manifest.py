"""A checkpoint's table of contents, and the checksums in it. See docs/checkpoint-format.md."""

import json
import os
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

from pyutils._core.atomic import errors_naming, sync_file
from pyutils._core.serialization import (
    READ_SIZE,
    DamagedCheckpointError,
    unmasked_write_errors,
)

FORMAT = 1
MANIFEST = "manifest.json"

# File name -> its "bytes" and "crc32".
Checksums = dict[str, dict[str, int]]

_WORTH_A_THREAD = 1 << 19
_WRITEBACK_SIZE = 32 << 20


class NewerFormatError(RuntimeError):
    """A checkpoint was written by a later version of the package."""


@dataclass(frozen=True)
class Manifest:
    step: int
    metric: float | None
    world_size: int
    files: Checksums

    def write(self, directory: Path) -> None:
        fields = {"format": FORMAT, **asdict(self)}
        with create_file(directory / MANIFEST, {}) as file:
            file.write(json.dumps({**fields, "crc32": _crc32_of(fields)}, indent=1).encode())

    @staticmethod
    def read(directory: Path) -> "Manifest":
        path = directory / MANIFEST
        with _reading(path) as file:
            contents = file.read()
        try:
            fields = json.loads(contents)
        except ValueError as error:
            raise DamagedCheckpointError(f"{path} is not whole JSON: {error}") from None
        # The checksum comes first, or one flipped bit could pass for a later format.
        if not isinstance(fields, dict) or fields.pop("crc32", None) != _crc32_of(fields):
            raise DamagedCheckpointError(f"{path} does not match its checksum")
        if (version := fields.pop("format")) > FORMAT:
            raise NewerFormatError(
                f"{directory} has checkpoint format {version}, but this version of pyutils reads "
                f"formats up to {FORMAT}. Upgrade torch-pyutils to restore it."
            )
        return Manifest(**fields)

    def verify(self, directory: Path, rank: int, world_size: int) -> None:
        """Check this rank's share of the files."""
        for name in sorted(self.files)[rank::world_size]:
            path, expected = directory / name, self.files[name]
            size = crc32 = 0
            with _reading(path) as file:
                while block := file.read(READ_SIZE):
                    size += len(block)
                    crc32 = zlib.crc32(block, crc32)
            if size != expected["bytes"]:
                raise DamagedCheckpointError(f"{path} has {size} bytes, not {expected['bytes']}")
            if crc32 != expected["crc32"]:
                raise DamagedCheckpointError(f"{path} does not match its checksum")


def has_manifest(directory: Path) -> bool:
    """Return whether the manifest was written to its end, whatever has damaged it since."""
    try:
        with _reading(directory / MANIFEST) as file:
            return file.read().endswith(b"\n}")
    except DamagedCheckpointError:
        return False


@contextmanager
def create_file(path: Path, checksums: Checksums) -> Iterator[Any]:
    """Open a new file for writing. On success, sync it and add it to ``checksums``."""
    with errors_naming(path), open(path, "xb") as file, ThreadPoolExecutor(1) as pool:
        writer = _ChecksumWriter(file, pool)
        with unmasked_write_errors():
            yield writer
        sync_file(file)
        checksums[path.name] = {"bytes": file.tell(), "crc32": writer.crc32}


class _ChecksumWriter:
    """Takes the CRC of large blocks on another thread while they are being written."""

    def __init__(self, file: BinaryIO, pool: ThreadPoolExecutor) -> None:
        self._file = file
        self._pool = pool
        self._written_back = 0
        self.crc32 = 0
        self.flush = file.flush
        self.tell = file.tell

    def write(self, data: bytes | memoryview) -> int:
        try:
            large = len(data) >= _WORTH_A_THREAD
            pending = self._pool.submit(zlib.crc32, data, self.crc32) if large else None
        except RuntimeError:  # A background save can outlive the interpreter's thread pools.
            pending = None
        try:
            size = self._file.write(data)
            self._start_writeback()
            return size
        finally:
            # Also after a failure, since `data` is torch's memory and only lent to this call.
            self.crc32 = pending.result() if pending else zlib.crc32(data, self.crc32)

    def _start_writeback(self) -> None:
        """Let the disk work while more is being written, instead of only at the fsync."""
        waiting = self._file.tell() - self._written_back
        if waiting >= _WRITEBACK_SIZE and hasattr(os, "posix_fadvise"):
            with suppress(OSError):  # Only a hint: a failure to write shows at the fsync.
                advice = os.POSIX_FADV_DONTNEED
                os.posix_fadvise(self._file.fileno(), self._written_back, waiting, advice)
            self._written_back += waiting

    def close(self) -> None:
        """Do nothing: `create_file` still has to sync the file."""


@contextmanager
def _reading(path: Path) -> Iterator[BinaryIO]:
    """Open a file. Its loss counts as damage. A read error may pass, and stays an `OSError`."""
    try:
        with errors_naming(path), open(path, "rb") as file:
            yield file
    except FileNotFoundError as error:
        raise DamagedCheckpointError(f"{path} cannot be read: {error.strerror}") from error


def _crc32_of(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())
