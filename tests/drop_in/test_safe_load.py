import argparse
import collections
import fractions
import os
import pathlib
import pickle
import re
import zipfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

from pyutils._core.serialization import DamagedCheckpointError, load
from tests.faults import flip_bit
from tests.versions import ZIPPED_OR_NOT, needs_old_format

REFUSALS = (DamagedCheckpointError, pickle.UnpicklingError)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.pth"


class MakesDirectory:
    def __init__(self, function, path):
        self.function, self.path = function, str(path)

    def __reduce__(self):
        return self.function, (self.path,)


@pytest.mark.parametrize("zipped", ZIPPED_OR_NOT)
def test_loads_the_plain_data_of_training_scripts(path, zipped):
    values = [
        argparse.Namespace(lr=0.1, out=pathlib.Path("runs/a")),
        pathlib.PurePosixPath("a"),
        pathlib.PureWindowsPath("c:/a"),
        *(np.float32(1.5), np.int64(3), np.bool_(True), np.str_("a"), np.datetime64("2020-01")),
        b"",
    ]
    arrays = [np.ones((2, 3), dtype=code) for code in "?bhilBHILefdFDSUO"]
    arrays += [np.empty(0), np.zeros(2, dtype=[("a", "i4"), ("b", ">f8")])]
    torch.save((values, arrays), path, _use_new_zipfile_serialization=zipped)
    loaded_values, loaded_arrays = load(path)
    assert [(type(v), v) for v in loaded_values] == [(type(v), v) for v in values]
    for loaded, array in zip(loaded_arrays, arrays, strict=True):
        np.testing.assert_array_equal(loaded, array, strict=True)


@pytest.mark.parametrize(
    ("value", "pattern", "other_name", "expected"),
    [
        (np.arange(2), rb"numpy\._?core", b"numpy.core", [0, 1]),
        (np.arange(2), rb"numpy\._?core", b"numpy._core", [0, 1]),
        (pathlib.Path("a"), rb"pathlib(\._local)?", b"pathlib._local", "a"),
        (pathlib.Path("a"), rb"PosixPath", b"WindowsPath", "a"),
    ],
)
@needs_old_format
def test_loads_what_other_versions_and_systems_wrote(path, value, pattern, other_name, expected):
    torch.save(value, path, _use_new_zipfile_serialization=False)
    path.write_bytes(re.sub(pattern, other_name, path.read_bytes()))
    loaded = load(path)
    assert (loaded.tolist() if isinstance(value, np.ndarray) else str(loaded)) == expected


@pytest.mark.parametrize("zipped", ZIPPED_OR_NOT)
@pytest.mark.parametrize("function", [os.mkdir, os.makedirs])
def test_runs_no_code(path, function, zipped):
    marker = path.with_name("ran")
    torch.save([MakesDirectory(function, marker)], path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(pickle.UnpicklingError, match=rf"saved\.pth.*{function.__name__}"):
        load(path)
    assert not marker.exists()


def test_an_object_array_hides_nothing(path):
    torch.save(np.array([fractions.Fraction(1, 2)]), path)
    with pytest.raises(pickle.UnpicklingError, match=r"fractions\.Fraction"):
        load(path)


def test_a_refusal_names_the_class_and_ways_to_allow_it_that_work(path, monkeypatch):
    half = fractions.Fraction(1, 2)
    torch.save(half, path)
    with pytest.raises(pickle.UnpicklingError) as caught:
        load(path)
    assert "add_safe_globals([fractions.Fraction])" in str(caught.value)
    with torch.serialization.safe_globals([fractions.Fraction]):
        assert load(path) == half
    monkeypatch.setenv(re.search(r"(TORCH_\w+)=1", str(caught.value))[1], "1")
    with pytest.warns(UserWarning, match="forcing weights_only=False"):
        assert load(path) == half


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_a_pickle_protocol_that_torch_cannot_load_safely_is_explained(path):
    torch.save(collections.OrderedDict(a=1), path, pickle_protocol=5)
    with pytest.raises(pickle.UnpicklingError, match=r"saved\.pth.*operand.*full unpickler"):
        load(path)


def test_leaves_torchs_allow_list_as_it_was_also_across_threads(path):
    torch.save([argparse.Namespace(a=np.int8(i)) for i in range(100)], path)
    with torch.serialization.safe_globals([argparse.Namespace, (np.dtype, "numpy.dtype")]):
        before = set(torch.serialization.get_safe_globals())
        with ThreadPoolExecutor(4) as pool:
            assert [len(loaded) for loaded in pool.map(load, [path] * 8)] == [100] * 8
        assert set(torch.serialization.get_safe_globals()) == before


def test_one_flipped_bit_in_a_tensor_is_refused_by_name(path):
    torch.save(torch.ones(1000), path)
    flip_bit(path, path.read_bytes().index(b"\x00\x00\x80\x3f") + 3, bit=6)
    assert torch.load(path)[0] == float("inf")
    with pytest.raises(DamagedCheckpointError, match=r"saved\.pth.*CRC"):
        load(path)


@pytest.mark.parametrize("has_threads", [True, False])
def test_every_large_tensor_is_checked(path, has_threads, monkeypatch):
    if not has_threads:
        monkeypatch.setattr("threading.Thread.start", mock.Mock(side_effect=RuntimeError))
    saved = [torch.full((100_000,), index + 0.5) for index in range(6)]
    torch.save(saved, path)
    torch.testing.assert_close(load(path), saved)
    for tensor in saved:
        offset = path.read_bytes().index(tensor.numpy().tobytes()) + 399_999
        flip_bit(path, offset)
        with pytest.raises(DamagedCheckpointError, match="CRC"):
            load(path)
        flip_bit(path, offset)


@pytest.mark.filterwarnings("ignore")
def test_no_flipped_bit_anywhere_gives_a_wrong_value(path):
    saved = torch.arange(1.0, 9.0)
    torch.save(saved, path)
    contents = path.read_bytes()
    # Each record has the same headers, so every bit of the tensor's and one bit of all others.
    thorough = [range(m.start() - 52, m.end()) for m in re.finditer(b"/data/0", contents)]
    refused = 0
    for offset in range(len(contents)):
        for bit in range(8) if any(offset in span for span in thorough) else [offset % 8]:
            flip_bit(path, offset, bit)
            try:
                assert torch.equal(load(path), saved), (offset, bit)
            except REFUSALS as error:
                assert str(path) in str(error)
                refused += 1
            flip_bit(path, offset, bit)
    assert refused > len(contents) // 2


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_cut_anywhere_is_refused_by_name(path, zipped):
    torch.save({"w": torch.ones(100)}, path, _use_new_zipfile_serialization=zipped)
    for size in [*range(path.stat().st_size - 1, 4, -7), 4, 1, 0]:
        os.truncate(path, size)
        with pytest.raises(REFUSALS, match=r"saved\.pth.*damaged"):
            load(path)


@pytest.mark.parametrize("text", ["version 1\noid sha256:0\n", "<html>Not found</html>"])
def test_a_failed_download_is_refused_by_name(path, text):
    path.write_text(text)
    with pytest.raises(REFUSALS, match=r"saved\.pth.*not a checkpoint"):
        load(path)


def test_a_file_saved_without_crcs_is_fine(path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.ones(3), path)
    finally:
        torch.serialization.set_crc32_options(True)
    with zipfile.ZipFile(path) as archive:
        assert not any(record.CRC for record in archive.infolist())
    assert torch.equal(load(path), torch.ones(3))
