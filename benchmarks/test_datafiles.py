"""Whether the streaming writers take time in step with size: one large file against four small."""

import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import lmdb
import numpy as np
import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from benchmarks.harness import Contender, compare
from pyutils import IncrementalNPZ, write_lmdb

RECORD_BYTES = 1 << 16
RECORDS = 1 << 12


def write_npz(path: Path, arrays: Iterable[np.ndarray]) -> None:
    with IncrementalNPZ(path) as writer:
        for array in arrays:
            writer.savez(array)


def count_npz(path: Path) -> int:
    with np.load(path) as archive:
        return len(archive.files)


def count_lmdb(path: Path) -> int:
    with lmdb.open(str(path), readonly=True) as database:
        return database.stat()["entries"] - 1


@pytest.mark.parametrize(
    ("name", "write", "count"),
    [("write_lmdb", write_lmdb, count_lmdb), ("IncrementalNPZ", write_npz, count_npz)],
)
def test_time_grows_with_size(
    benchmark: BenchmarkFixture,
    tmp_path: Path,
    name: str,
    write: Callable[[Path, Iterable[np.ndarray]], None],
    count: Callable[[Path], int],
) -> None:
    record = np.random.default_rng(0).integers(256, size=RECORD_BYTES, dtype=np.uint8)
    directory = tmp_path / "files"

    def write_all(files: int) -> None:
        directory.mkdir()
        for index in range(files):
            write(directory / str(index), (record for _ in range(RECORDS // files)))
        assert sum(map(count, directory.iterdir())) == RECORDS
        shutil.rmtree(directory)

    compare(
        benchmark,
        "Data files",
        f"{name}, 256 MiB in records of 64 KiB",
        [
            Contender("pyutils", "one file", lambda: write_all(1)),
            Contender("floor", "four files of 64 MiB", lambda: write_all(4)),
        ],
        rounds=3,
    )
