"""Writing a stream of Python objects to an LMDB database."""

import io
import os
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from pyutils._core.atomic import Replacement, atomic_write, make_directories
from pyutils._core.checks import check_int
from pyutils._core.paths import StrPath, as_path

# A full map kills its transaction, so each one's records are held until it has committed.
_TRANSACTION_BYTES = 16 << 20
_RECORD_OVERHEAD = 200

_Record = tuple[bytes, bytes]


def write_lmdb(filename: StrPath, iterable: Iterable[Any], map_size: int = 2**20) -> None:
    """Replace an LMDB database, atomically. This needs the ``lmdb`` package.

    Args:
        filename: The database's directory.
        iterable: Read once. The keys ``b"0"``, ``b"1"``, ... hold the pickled items, and
            ``b"num_examples"`` their pickled count.
        map_size: Where the map starts. It doubles as needed.

    Example:
        >>> pyutils.write_lmdb("train.lmdb", ({"id": i} for i in range(100)))
    """
    import lmdb

    directory = as_path(filename, "filename")
    map_size = check_int("map_size", map_size, 0)
    items = iter(iterable)

    is_new = not directory.exists()
    make_directories(directory)
    try:
        with Replacement(directory / "data.mdb") as replacement:
            with _as_os_errors(lmdb, directory):
                # Nobody else sees this file yet, and the replacement syncs it once at the end.
                database = lmdb.open(
                    str(replacement.path_for_library()),
                    map_size=map_size,
                    subdir=False,
                    lock=False,
                    sync=False,
                )
            with database:
                for records in _transactions(items):
                    with _as_os_errors(lmdb, directory):
                        _commit(lmdb, database, records)
            # While a reader has it open, the lock file says which of the old file's transactions
            # is the latest. Readers of the new file must not find that.
            with atomic_write(directory / "lock.mdb"):
                pass
    except BaseException:
        if is_new:
            with suppress(OSError):
                directory.rmdir()
        raise


class _Pickler(pickle.Pickler):
    """Stores only its own elements for a view, where torch would store the whole base tensor."""

    def __init__(self) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream)

    def dumps(self, item: Any) -> bytes:
        self.dump(item)
        record = self._stream.getvalue()
        self.memo = {}  # Each record must stand alone.
        self._stream.seek(0)
        self._stream.truncate()
        return record

    def reducer_override(self, obj: Any) -> Any:
        # A parameter is pickled by way of its data, which then comes here.
        if not isinstance(obj, torch.Tensor) or isinstance(obj, torch.nn.Parameter):
            return NotImplemented
        is_dense = obj.layout == torch.strided and not obj.is_nested
        if not is_dense or obj.untyped_storage().nbytes() <= obj.nbytes:
            return NotImplemented
        copy = obj.detach().clone().requires_grad_(obj.requires_grad)
        vars(copy).update(vars(obj))
        return copy.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


def _transactions(items: Iterator[Any]) -> Iterator[list[_Record]]:
    records: list[_Record] = []
    count = size = 0
    dumps = _Pickler().dumps
    for item in items:
        records.append((b"%d" % count, dumps(item)))
        count += 1
        size += len(records[-1][1]) + _RECORD_OVERHEAD
        if size >= _TRANSACTION_BYTES:
            yield records
            records.clear()
            size = 0
    yield [*records, (b"num_examples", pickle.dumps(count))]


def _commit(lmdb: ModuleType, database: Any, records: list[_Record]) -> None:
    while True:
        try:
            with database.begin(write=True) as transaction:
                for key, value in records:
                    transaction.put(key, value)
            return
        except lmdb.MapFullError:
            database.set_mapsize(2 * database.info()["map_size"])


@contextmanager
def _as_os_errors(lmdb: ModuleType, directory: Path) -> Iterator[None]:
    try:
        yield
    except lmdb.Error as error:
        code = getattr(error, "code", 0)
        if code > 0:  # LMDB's own codes are negative, and the rest are errno values.
            raise OSError(code, os.strerror(code), str(directory)) from error
        raise
