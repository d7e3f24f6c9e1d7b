import errno
import pickle
import sys
import threading
import time

import lmdb
import numpy as np
import pytest

from pyutils import write_lmdb
from support.ranks import run_ranks
from tests.faults import file_size_limit, kill_when_ready, names


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.lmdb"


def contents(database):
    with database.begin() as transaction:
        return {key: pickle.loads(value) for key, value in transaction.cursor()}


def read(path):
    with lmdb.open(str(path), readonly=True) as database:
        return contents(database)


def expected(items):
    return {b"%d" % i: item for i, item in enumerate(items)} | {b"num_examples": len(items)}


@pytest.mark.parametrize("items", [[], [None], [{"a": [1]}, "b", 3.0]])
def test_keys_and_count(path, items):
    assert write_lmdb(str(path), items) is None
    assert read(path) == expected(items)
    assert names(path) == ["data.mdb", "lock.mdb"]


@pytest.mark.parametrize(("count", "size"), [(300, 4096), (3, 20 << 20), (100_000, 1)])
def test_the_map_grows_under_a_generator(path, count, size):
    def records():
        return (bytes([i % 256]) * size for i in range(count))

    write_lmdb(path, records())
    assert read(path) == expected(list(records()))


def test_rewriting_leaves_no_stale_keys_and_spares_other_files(path):
    write_lmdb(path, range(5))
    (path / "notes").write_text("mine")
    write_lmdb(path, "ab", map_size=1)
    assert read(path) == expected("ab") and (path / "notes").read_text() == "mine"


def test_a_database_can_be_rewritten_from_itself(path):
    write_lmdb(path, range(3))
    with lmdb.open(str(path), readonly=True) as old:
        write_lmdb(path, (10 * contents(old)[b"%d" % i] for i in range(3)))
        assert contents(old) == expected(range(3))
    assert read(path) == expected([0, 10, 20])


def test_a_reader_of_the_old_contents_does_not_mislead_other_processes(path):
    write_lmdb(path, [1])
    # One transaction more than before, so that the other of LMDB's two roots is the latest.
    items = [bytes(17 << 20), 2]
    with lmdb.open(str(path), readonly=True):
        write_lmdb(path, items)
        assert run_ranks(read, path, world_size=1, start_group=False) == [expected(items)]


def failing(error):
    yield bytes(17 << 20)
    raise error


@pytest.mark.parametrize("error", [OSError(errno.EIO, "mine"), KeyboardInterrupt()])
def test_an_error_from_the_input_passes_unchanged_and_keeps_the_old_contents(path, error):
    write_lmdb(path, "old")
    text = str(error)
    with pytest.raises(type(error)) as caught:
        write_lmdb(path, failing(error))
    assert caught.value is error and str(error) == text
    assert read(path) == expected("old") and names(path) == ["data.mdb", "lock.mdb"]


def test_a_failed_first_write_leaves_nothing(path):
    with pytest.raises(TypeError, match="pickle"):
        write_lmdb(path, [1, threading.Lock()])
    assert not path.exists()


def test_a_full_disk_is_an_os_error_that_names_the_database(path):
    write_lmdb(path, "old")
    with file_size_limit(100_000), pytest.raises(OSError) as caught:
        write_lmdb(path, [np.zeros(100_000)])
    # LMDB reports a short write as EIO.
    assert caught.value.errno in (errno.EFBIG, errno.EIO) and caught.value.filename == str(path)
    assert read(path) == expected("old")


def write_and_stall(ready, path):
    def items():
        yield bytes(17 << 20)
        ready()
        time.sleep(60)

    write_lmdb(path, items())


def test_a_kill_keeps_the_old_contents(path):
    write_lmdb(path, "old")
    kill_when_ready(write_and_stall, path)
    assert read(path) == expected("old")
    write_lmdb(path, "new")
    assert names(path) == ["data.mdb", "lock.mdb"]


def test_without_lmdb_the_error_names_it(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lmdb", None)
    with pytest.raises(ImportError, match="lmdb"):
        write_lmdb(path, [1])


def test_bad_input(path):
    with pytest.raises(TypeError, match=r"filename.*None"):
        write_lmdb(None, [])
    with pytest.raises(TypeError, match="not iterable"):
        write_lmdb(path, 3)
    with pytest.raises(TypeError, match=r"map_size.*'1G'"):
        write_lmdb(path, [], "1G")
    with pytest.raises(ValueError, match=r"map_size.*-1"):
        write_lmdb(path, [], -1)
    path.write_text("a file")
    with pytest.raises(FileExistsError):
        write_lmdb(path, [])
    assert path.read_text() == "a file"
