"""The files of one checkpoint. See dev/checkpoint-format.md."""

import functools
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Literal

import torch

from pyutils._core.atomic import errors_naming, sync_file
from pyutils._core.nested import KeyPath, leaves_by_path
from pyutils._core.ranks import Ranks
from pyutils._core.serialization import (
    READ_SIZE,
    DamagedCheckpointError,
    load,
    unmasked_write_errors,
    why_refused,
)
from pyutils.checkpoint._tensors import replace_leaves

FORMAT = 2
MANIFEST = "manifest.json"

Best = Literal["min", "max"]
# File name -> its "bytes" and "crc32".
Checksums = dict[str, dict[str, int]]

_RECORD_FORMAT = 1
_WORTH_A_THREAD = 1 << 19
_WRITEBACK_SIZE = 32 << 20


class NewerFormatError(RuntimeError):
    """A checkpoint was written by a later version of the package."""


@dataclass(frozen=True)
class Retention:
    """Which checkpoints stay. ``best`` is None if the direction was never recorded."""

    keep: int | None = 3
    keep_every: int | None = None
    best: Best | None = "min"


@dataclass(frozen=True)
class Manifest:
    """A checkpoint's table of contents. Format 1 has the defaults for the last three fields."""

    step: int
    metric: float | None
    world_size: int
    files: Checksums
    run: int = 0
    objects: list[str] = field(default_factory=list)
    retention: Retention | None = None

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
                f"formats up to {FORMAT}. Upgrade pyutils to restore it."
            )
        retention = fields.pop("retention", None)
        return Manifest(**fields, retention=retention and Retention(**retention))


@dataclass
class Record:
    """What one rank saves: the contents of ``rank-N.pt``."""

    objects: dict[str, Any] = field(default_factory=dict)
    random: dict[str, Any] = field(default_factory=dict)
    shared: list[KeyPath] = field(default_factory=list)
    sharded: dict[str, KeyPath] = field(default_factory=dict)
    abandoned: list[str] = field(default_factory=list)
    best: Best | None = None
    # By the name of a model.
    frozen: dict[str, dict[str, str]] = field(default_factory=dict)
    ties: dict[str, list[list[str]]] = field(default_factory=dict)
    buffers: dict[str, list[str]] = field(default_factory=dict)
    # By the name of an optimizer.
    parameters: dict[str, list[tuple[str, str] | None]] = field(default_factory=dict)
    shapes: dict[str, Any] = field(default_factory=dict)
    partitioned: list[str] = field(default_factory=list)
    # By the name of a loader.
    generators: dict[str, torch.Tensor | None] = field(default_factory=dict)
    samplers: dict[str, dict[str, Any]] = field(default_factory=dict)

    def write(self, path: Path) -> Checksums:
        """Write the record, less the tensors that go into the shards."""
        always = ("random", "shared", "sharded", "generators")
        contents = {key: value for key, value in vars(self).items() if value or key in always}
        contents["objects"] = replace_leaves(self.objects, dict.fromkeys(self.sharded.values()))
        checksums: Checksums = {}
        with create_file(path, checksums) as file:
            torch.save({"format": _RECORD_FORMAT, **contents}, file)
        return checksums

    @staticmethod
    def read(directory: Path, rank: int, *, mmap: bool = True) -> "Record":
        # The manifest's checksums cover more than the zip's own.
        contents = load(rank_file(directory, rank), check_crcs=False, mmap=mmap)
        del contents["format"]
        return Record(**contents)

    def require(self, names: Iterable[str], path: Path) -> None:
        if missing := [name for name in names if name not in self.objects]:
            raise ValueError(f"{path} has no state for {missing}, only for {list(self.objects)}")

    def fill_shared(self, first: "Record") -> None:
        """Put back the tensors that were left to rank 0's record."""
        tensors = dict(leaves_by_path(first.objects))
        self.objects = replace_leaves(self.objects, {path: tensors[path] for path in self.shared})


class Reader:
    """A verified checkpoint, as one rank of ``ranks`` sees it."""

    def __init__(self, path: Path, manifest: Manifest, ranks: Ranks) -> None:
        self.path, self.manifest, self.ranks = path, manifest, ranks
        self.is_resized = manifest.world_size != ranks.size
        self.is_new_rank = ranks.rank >= manifest.world_size

    @functools.cached_property
    def own(self) -> Record:
        """This rank's record, in memory. A rank that did not save gets rank 0's."""
        record = Record.read(self.path, 0 if self.is_new_rank else self.ranks.rank, mmap=False)
        if record.shared:
            record.fill_shared(Record.read(self.path, 0, mmap=False))
        return record

    @functools.cached_property
    def records(self) -> list[Record]:
        """Every rank's record. Tensors are mapped from the files, so copy those that you keep."""
        records = [Record.read(self.path, rank) for rank in range(self.manifest.world_size)]
        for record in records[1:]:
            record.fill_shared(records[0])
        return records


def rank_file(directory: Path, rank: int) -> Path:
    return directory / f"rank-{rank}.pt"


def verify(directory: Path, ranks: Ranks) -> Manifest:
    """Check every file against the manifest. The ranks share the work."""

    def verify_share() -> Manifest:
        manifest = Manifest.read(directory)
        for name in sorted(manifest.files)[ranks.rank :: ranks.size]:
            path, expected = directory / name, manifest.files[name]
            size = crc32 = 0
            with _reading(path) as file:
                while block := file.read(READ_SIZE):
                    size += len(block)
                    crc32 = zlib.crc32(block, crc32)
            if size != expected["bytes"]:
                raise DamagedCheckpointError(f"{path} has {size} bytes, not {expected['bytes']}")
            if crc32 != expected["crc32"]:
                raise DamagedCheckpointError(f"{path} does not match its checksum")
        return manifest

    return ranks.each(verify_share)[0]


def has_manifest(directory: Path) -> bool:
    """Return whether the manifest was written to its end, whatever has damaged it since."""
    try:
        with _reading(directory / MANIFEST) as file:
            return file.read().endswith(b"\n}")
    except DamagedCheckpointError:
        return False


def why_file_is_refused(path: Path) -> str | None:
    """Return why safe loading would refuse one of a checkpoint's files, or None."""
    if path.name == ".metadata":
        from pyutils.checkpoint._sharded import why_metadata_is_refused

        return why_metadata_is_refused(path)
    return why_refused(path) if path.suffix == ".pt" else None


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
    is_listed = False
    try:
        with errors_naming(path), open(path, "rb") as file:
            yield file
    except FileNotFoundError as error:
        with suppress(FileNotFoundError):
            is_listed = path.name in os.listdir(path.parent)
        if is_listed:
            raise
        raise DamagedCheckpointError(f"{path} cannot be read: {error.strerror}") from error


def _crc32_of(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())
