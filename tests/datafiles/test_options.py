"""Views in a database, an archive's mode, and paths as people type them."""

import argparse
import fcntl
import io
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import pyutils
from pyutils import IncrementalNPZ, write_lmdb
from tests.faults import names

lmdb = pytest.importorskip("lmdb")


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda row: row, lambda item: item),
        (lambda row: [SimpleNamespace(x=row)], lambda item: item[0].x),
        (torch.nn.Parameter, lambda item: item.data),
    ],
)
def test_a_row_is_stored_without_its_table(tmp_path, wrap, unwrap):
    table = torch.randn(300, 256)
    write_lmdb(tmp_path, map(wrap, table))
    assert (tmp_path / "data.mdb").stat().st_size < 2e6
    with lmdb.open(str(tmp_path), readonly=True) as database, database.begin() as transaction:
        item = pickle.loads(transaction.get(b"7"))
    assert type(item) is type(wrap(table[7])) and torch.equal(unwrap(item), table[7])


def test_each_record_stands_alone(tmp_path):
    reused = ["same"]
    write_lmdb(tmp_path, (reused.append(i) or reused for i in range(3)))
    with lmdb.open(str(tmp_path), readonly=True) as database, database.begin() as transaction:
        assert pickle.loads(transaction.get(b"2")) == ["same", 0, 1, 2]


def test_lmdb_writes_to_a_file_that_nobody_has_locked(tmp_path, monkeypatch):
    real_open, opened = lmdb.open, []

    def open_as_on_smb(path, **options):
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        opened.append(path)
        return real_open(path, **options)

    monkeypatch.setattr(lmdb, "open", open_as_on_smb)
    write_lmdb(tmp_path, [1])
    assert opened and names(tmp_path) == ["data.mdb", "lock.mdb"]


@pytest.mark.parametrize(("mode", "keys"), [("a", ["arr_0", "arr_1"]), ("w", ["arr_0"])])
@pytest.mark.parametrize("in_memory", [False, True])
def test_modes(tmp_path, mode, keys, in_memory):
    file = io.BytesIO() if in_memory else tmp_path / "a.npz"
    for value in (1, 2):
        with IncrementalNPZ(file, mode=mode) as writer:
            writer.savez(value)
    with np.load(io.BytesIO(file.getvalue()) if in_memory else file) as arrays:
        assert (arrays.files, arrays[keys[-1]]) == (keys, 2)
    with pytest.raises(ValueError, match=r"mode .*'x'"):
        IncrementalNPZ(file, mode="x")


def test_a_tilde_is_the_home_folder_and_a_url_is_refused(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    write_lmdb("~/data", [])
    IncrementalNPZ("~/arrays").close()
    assert pyutils.check_is_dir("~/data") == str(home / "data")
    assert pyutils.check_is_file("~/arrays.npz") == str(home / "arrays.npz")
    for call in (lambda url: write_lmdb(url, []), IncrementalNPZ, pyutils.check_is_dir):
        with pytest.raises((ValueError, argparse.ArgumentTypeError), match="only local paths"):
            call("s3://bucket/data")
    assert names(tmp_path) == ["home"]
