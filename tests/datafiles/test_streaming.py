"""Both writers hold a bounded amount of memory, however much they write."""

import sys
from pathlib import Path

import numpy as np
import pytest

from pyutils import IncrementalNPZ, write_lmdb
from support.memory import peak_heap_growth
from support.ranks import run_ranks

GIGABYTE = 1 << 30


def records(size):
    return (np.full(size, i % 256, dtype=np.uint8) for i in range(GIGABYTE // size))


def write_npz(path, arrays):
    with IncrementalNPZ(path) as writer:
        for array in arrays:
            writer.savez(array)


def measure(write, path, size):
    with peak_heap_growth() as peak:
        write(path, records(size))
    return peak()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the heap's size from /proc")
@pytest.mark.parametrize("write", [write_lmdb, write_npz])
def test_a_gigabyte_takes_under_200_mb_of_heap(tmp_path, write):
    path = tmp_path / "data"
    try:
        [peak] = run_ranks(measure, write, path, 1 << 16, world_size=1, start_group=False)
        assert sum(file.stat().st_size for file in files(tmp_path)) > GIGABYTE
        assert peak < 200e6
    finally:
        for file in files(tmp_path):
            file.unlink()


def files(directory: Path):
    return [path for path in directory.rglob("*") if path.is_file()]
