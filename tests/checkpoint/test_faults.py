"""Fail the Nth file call for every N, reads and listings too, and then go on saving."""

import errno
import itertools
import os
import shutil
import warnings
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from pyutils import DamagedCheckpointError, export_weights, safe_torch_load
from tests.checkpoint.states import Run, listed, saved, steps
from tests.faults import Disk, Killed, flip_bit, mounted, names
from tests.versions import ZIPPED_OR_NOT

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FAULTS = {"error": {}, "kill": {"kill": True}, "interrupt": {"error": KeyboardInterrupt}}


@pytest.fixture(autouse=True)
def _quick_syncs(monkeypatch):
    # They still count and fail. No fault here loses the page cache.
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def copies(start):
    for n in itertools.count():
        yield n, Path(shutil.copytree(start, start.with_name(str(n))))


@pytest.mark.parametrize(
    ("mount", "fault"),
    [
        ("disk", "error"),
        ("disk", "interrupt"),
        ("gcsfuse", "kill"),
        ("mountpoint", "error"),
        ("mountpoint", "kill"),
    ],
)
@pytest.mark.slow
def test_every_call_of_two_saves(tmp_path, mount, fault):
    # On a bucket the first save finds out that it cannot rename, and the second knows.
    Run(tmp_path / "start", keep=1).save(1, metric=0.5).save(2)
    for n, directory in copies(tmp_path / "start"):
        run, finished = Run(directory, keep=1), 2
        run.restore()
        options = {"error": errno.EIO, "reads": True} | FAULTS[fault]
        with mounted(mount):
            with (
                Disk(directory, n, **options).watching() as disk,
                warnings.catch_warnings(record=True),
                suppress(Killed, KeyboardInterrupt),
            ):
                warnings.simplefilter("always")
                try:
                    for step in (3, 4):
                        run.save(step)
                        finished = step
                except OSError as error:
                    assert error.errno == errno.EIO
            on_disk = listed(directory)
            assert on_disk[0] == 1 and on_disk[-1] in (finished, finished + 1), disk.calls[n]
            assert all(Run(directory).restore(step) == step for step in on_disk)

            (Run(directory, keep=1) if fault == "kill" else run).save(5)
        assert steps(directory) == [1, 5] and len(names(directory)) == 2, disk.calls[n]
        if not disk.failed:
            break
    assert n > 50


@pytest.mark.parametrize("fault", ["error", "interrupt"])
@pytest.mark.parametrize("which", [None, "best"])
def test_every_call_of_a_restore(tmp_path, which, fault):
    Run(tmp_path / "start", keep=None).save(1, 2).save(3, metric=0)
    for n, directory in copies(tmp_path / "start"):
        run = Run(directory, keep=None)
        options = {"error": errno.EIO, "reads": True} | FAULTS[fault]
        with Disk(directory, n, **options).watching() as disk:
            try:
                assert run.restore(which) == 3
            except (OSError, KeyboardInterrupt) as error:
                assert getattr(error, "errno", errno.EIO) == errno.EIO and run.holds(-1)
        assert run.restore(which) == 3
        run.save(4)
        assert steps(directory) == [1, 2, 3, 4]
        assert all(names(path) == ["manifest.json", "rank-0.pt"] for path in saved(directory))
        if not disk.failed:
            break
    assert n > 12


def test_a_checkpoint_that_could_not_be_read_is_kept_until_it_can(tmp_path):
    run = Run(tmp_path, keep=1).save(1)
    with Disk(tmp_path, 2, error=errno.EIO, reads=True).watching(), pytest.raises(OSError):
        run.restore()
    assert steps(tmp_path) == [1]
    run.save(2, 3)
    assert steps(tmp_path) == [1, 3]
    run.restore(1)
    run.save(4)
    assert steps(tmp_path) == [4]


@pytest.mark.parametrize("zipped", ZIPPED_OR_NOT)
def test_a_read_error_in_one_file_is_not_damage(tmp_path, zipped):
    path = tmp_path / "weights.pt"
    torch.save([torch.ones(10_000), torch.ones(3)], path, _use_new_zipfile_serialization=zipped)
    for n in itertools.count():
        with Disk(tmp_path, n, error=errno.EIO, reads=True).watching() as disk:
            try:
                assert safe_torch_load(path)[0].sum() == 10_000
            except OSError as error:
                assert (error.errno, error.filename) == (errno.EIO, str(path))
        if not disk.failed:
            break
    assert n >= 3


@pytest.mark.parametrize("mount", ["gcsfuse", "mountpoint"])
class TestBuckets:
    def test_checkpoints_have_their_usual_names(self, tmp_path, mount):
        with mounted(mount):
            run = Run(tmp_path, keep=2, background=True).save(1, 2, 3)
            assert run.restore() == 3
        assert names(tmp_path) == ["save-000002-step-2", "save-000003-step-3"]
        assert export_weights(tmp_path)["weight"].eq(3).all()

    @pytest.mark.parametrize("marker_remains", [False, True])
    def test_damage_is_not_taken_for_an_unfinished_save(self, tmp_path, mount, marker_remains):
        with mounted(mount):
            run = Run(tmp_path, keep=1).save(1)
            if marker_remains:  # As after a kill just after the commit.
                saved(tmp_path)[0].with_suffix(".unfinished").touch()
            flip_bit(saved(tmp_path)[0] / "manifest.json", 20)
            with pytest.raises(DamagedCheckpointError):
                Run(tmp_path).restore()
            run.save(2, 3)
        assert steps(tmp_path) == [1, 3]
