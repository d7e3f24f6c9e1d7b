import errno
import gc
import io
import itertools
import threading
import time
import zipfile
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
import torch

from pyutils import IncrementalNPZ
from tests.faults import Disk, file_size_limit, kill_when_ready, names


@pytest.fixture
def path(tmp_path):
    return tmp_path / "arrays.npz"


@pytest.fixture
def old(path):
    np.savez_compressed(path, old=[1, 2])
    return path


def read(file):
    with np.load(file, allow_pickle=True) as archive:
        assert archive.zip.testzip() is None
        assert len(set(archive.files)) == len(archive.files)
        return {key: archive[key].tolist() for key in archive.files}


def test_any_key_and_any_value(path):
    keys = ["file", "self", "allow_pickle", "a/b", "a.npz", "größe", "with space"]
    with IncrementalNPZ(path) as writer:
        assert isinstance(writer.zip, zipfile.ZipFile)
        writer.savez([1], torch.tensor([2]), **dict.fromkeys(keys, 3))
        writer.savez(np.eye(2)[:, ::-1], record={"a": [4]}, empty=np.empty(0))
    assert read(path) == {
        **{"arr_0": [1], "arr_1": [2], "arr_2": [[0, 1], [1, 0]]},
        **dict.fromkeys(keys, 3),
        **{"record": {"a": [4]}, "empty": []},
    }


def test_only_a_str_gains_the_suffix(tmp_path):
    for file in (str(tmp_path / "a"), str(tmp_path / "b.npz"), tmp_path / "c"):
        IncrementalNPZ(file).close()
    assert names(tmp_path) == ["a.npz", "b.npz", "c"]
    assert read(tmp_path / "a.npz") == {}


def test_appends_and_goes_on_numbering(old):
    for value in range(3):
        with IncrementalNPZ(old) as writer:
            writer.savez(value)
    with IncrementalNPZ(old) as writer:
        writer.savez(arr_3="named")
        writer.savez(4)
        with pytest.raises(ValueError, match="arr_5"):
            writer.savez(5, arr_5=5)
    numbered = {f"arr_{i}": value for i, value in enumerate([0, 1, 2, "named", 4])}
    assert read(old) == {"old": [1, 2], **numbered}


@pytest.mark.parametrize("key", ["old", "new"])
def test_a_repeated_key_raises_and_adds_nothing(old, key):
    with IncrementalNPZ(old) as writer:
        writer.savez(new=3)
        with pytest.raises(ValueError, match=f"already has an array '{key}'"):
            writer.savez(other=4, **{key: 4})
    assert read(old) == {"old": [1, 2], "new": 3}


def test_a_second_writer_is_refused_at_once(path):
    with IncrementalNPZ(path) as writer:
        with pytest.raises(RuntimeError, match="another IncrementalNPZ"):
            IncrementalNPZ(path)
        writer.savez(a=1)
    assert read(path) == {"a": 1} and names(path.parent) == [path.name]


def test_where_there_are_no_locks_both_writers_arrays_are_kept(path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError(errno.ENOSYS, "no locks")))
    first, second = IncrementalNPZ(path), IncrementalNPZ(path)
    first.savez(a=1)
    second.savez(b=2)
    first.close()
    with pytest.raises(RuntimeError, match="another writer") as caught:
        second.close()
    assert read(path) | read(str(caught.value).split()[-1]) == {"a": 1, "b": 2}


def test_an_array_that_fails_costs_no_other(old):
    with pytest.raises(TypeError, match="pickle"), IncrementalNPZ(old) as writer:
        writer.savez(before=1)
        writer.savez(new={"lock": threading.Lock()})
    assert read(old) == {"old": [1, 2], "before": 1}


def test_file_objects(path):
    buffer = io.BytesIO()
    for value in range(2):
        with IncrementalNPZ(buffer) as writer:
            writer.savez(value)
    buffer.seek(0)
    assert read(buffer) == {"arr_0": 0, "arr_1": 1}
    for mode in ("wb", "r+b"):
        with open(path, mode) as file, IncrementalNPZ(file) as writer:
            writer.savez(mode)
    assert read(path) == {"arr_0": "wb", "arr_1": "r+b"}
    for mode in ("ab", "rb", "r+"):
        with open(path, mode) as file, pytest.raises(ValueError, match="must be opened with mode"):
            IncrementalNPZ(file)


def test_a_stream_that_cannot_seek():
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

        def seek(self, *_):
            raise io.UnsupportedOperation

    pipe = Pipe()
    with IncrementalNPZ(pipe) as writer:
        writer.savez(a=1)
    assert read(io.BytesIO(pipe.getvalue())) == {"a": 1}


@pytest.mark.parametrize("cut", [False, True])
def test_other_contents_are_refused_and_kept(old, cut):
    contents = old.read_bytes()[:-10] if cut else b"my notes"
    old.write_bytes(contents)
    with pytest.raises(ValueError, match=r"arrays\.npz is not a whole zip"):
        IncrementalNPZ(old)
    with pytest.raises(ValueError, match="not a whole zip"):
        IncrementalNPZ(io.BytesIO(contents))
    assert old.read_bytes() == contents and names(old.parent) == [old.name]


def test_an_empty_file_counts_as_new(path):
    path.touch()
    with IncrementalNPZ(path) as writer:
        writer.savez(a=1)
    assert read(path) == {"a": 1}


def test_closing_twice_is_fine_and_writing_afterwards_is_not(path):
    with IncrementalNPZ(path) as writer:
        writer.close()
    with pytest.raises(ValueError, match="closed"):
        writer.savez(1)


def test_a_writer_that_is_dropped_keeps_its_arrays(path):
    IncrementalNPZ(path).savez(a=1)
    assert read(path) == {"a": 1}


def test_a_subclass_can_choose_compression(path):
    class Compressed(IncrementalNPZ):
        def zipfile_factory(self, *args, **kwargs):
            return super().zipfile_factory(*args, **kwargs | {"compression": zipfile.ZIP_DEFLATED})

    with Compressed(path) as writer:
        writer.savez(np.zeros(10_000))
    assert path.stat().st_size < 1000 and read(path) == {"arr_0": [0] * 10_000}


def write_and_stall(ready, path):
    with IncrementalNPZ(path) as writer:
        writer.savez(np.zeros(100_000))
        ready()
        time.sleep(60)


def test_a_kill_leaves_the_file_as_it_was(old):
    before = old.read_bytes()
    kill_when_ready(write_and_stall, old)
    assert old.read_bytes() == before
    IncrementalNPZ(old).close()
    assert names(old.parent) == [old.name]


def test_a_full_disk_names_the_file_and_keeps_it(old):
    with file_size_limit(50_000), pytest.raises(OSError) as caught, IncrementalNPZ(old) as writer:
        writer.savez(np.zeros(100_000))
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(old))
    assert read(old) == {"old": [1, 2]} and names(old.parent) == [old.name]


def test_a_failure_of_any_call_leaves_only_whole_arrays(path):
    everything = {"old": [1, 2], "a": [1] * 3000, "b": [2] * 3000}
    for n in itertools.count():
        np.savez(path, old=everything["old"])
        finished = False
        with Disk(path.parent, n).watching() as disk, suppress(OSError):
            with IncrementalNPZ(path) as writer:
                writer.savez(a=everything["a"], b=everything["b"])
            finished = True
        found = read(path)
        assert "old" in found and found == {key: everything[key] for key in found}
        assert found == everything or not finished
        if not disk.failed:
            break
    assert n > 10


def test_a_failed_read_leaves_a_file_object_as_it_was():
    class Flaky(io.BytesIO):
        def read(self, *size):
            if next(self.reads) == n:
                raise OSError(errno.EIO, "a passing fault")
            return super().read(*size)

    np.savez(saved := io.BytesIO(), old=[1, 2])
    for n in itertools.count():
        stream = Flaky(saved.getvalue())
        stream.reads = itertools.count()
        with suppress(OSError):
            IncrementalNPZ(stream).close()
        gc.collect()
        assert stream.getvalue() == saved.getvalue()
        if next(stream.reads) <= n:
            break
    assert n > 3


def test_bad_input(path):
    with pytest.raises(TypeError, match=r"file must be.*None"):
        IncrementalNPZ(None)
    with IncrementalNPZ(path) as writer, pytest.raises(ValueError, match="cannot hold the key"):
        writer.savez(**{"a\0b": 1})
