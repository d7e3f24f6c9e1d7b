"""Opening a directory again: with other options, as another run, or in the wrong place."""

import errno
import os
import shutil
import warnings
from pathlib import Path

import pytest
from torch import nn

from pyutils import Checkpointer, export_weights
from pyutils.checkpoint._format import Manifest
from tests.checkpoint.states import Box, Run, saved, steps
from tests.faults import names

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RELEASED = Path(__file__).parents[1] / "release" / "0.2.0"
SCORES = {1: 0.5, 2: 0.9, 3: 0.6, 4: 0.7, 5: 0.65}


def save_scores(directory, **options):
    run = Run(directory, **options)
    for step, score in SCORES.items():
        run.save(step, metric=score)


def reopened(directory, **options):
    run = Run(directory, **options)
    run.restore()
    return run


class TestOptionsFollowTheRecord:
    def test_best(self, tmp_path):
        save_scores(tmp_path, best="max")
        assert Run(tmp_path).restore("best") == 2
        reopened(tmp_path).save(6, 7, 8, metric=0.1)
        assert steps(tmp_path) == [2, 6, 7, 8] and Run(tmp_path).restore("best") == 2

    def test_keep_and_keep_every_each_by_itself(self, tmp_path):
        Run(tmp_path, keep=None, keep_every=4).save(*range(1, 11))
        reopened(tmp_path).save(11)
        assert steps(tmp_path) == [*range(1, 12)]
        reopened(tmp_path, keep=1).save(13)
        reopened(tmp_path).save(14)
        assert steps(tmp_path) == [4, 8, 14]
        reopened(tmp_path, keep_every=None).save(15)
        assert steps(tmp_path) == [15]


class TestOnlyWhatIsSupersededGoes:
    def test_a_run_that_never_restored_leaves_the_earlier_one_for_good(self, tmp_path):
        Run(tmp_path).save(9800, 9900, 9950)
        Run(tmp_path).save(10, 20, 30)
        reopened(tmp_path).save(9950, 10_000, 10_100)
        assert steps(tmp_path) == [9800, 9900, 9950, 9950, 10_000, 10_100]

    def test_so_does_one_in_a_new_process_that_starts_at_a_later_step(self, tmp_path):
        Run(tmp_path / "first").save(1, 2)
        directory = shutil.copytree(tmp_path / "first", tmp_path / "unknown to this process")
        Run(directory, keep=1).save(10, 20)
        assert steps(directory) == [1, 2, 20]

    def test_going_back_to_the_earlier_run_leaves_the_other(self, tmp_path):
        Run(tmp_path, keep=1).save(100)
        run = Run(tmp_path).save(10)
        run.restore(100)
        run.save(110)
        assert steps(tmp_path) == [10, 110]

    def test_an_object_that_is_no_longer_saved_keeps_its_last_state(self, tmp_path):
        Run(tmp_path, keep=1).save(1)
        checkpointer = Checkpointer(tmp_path, {"box": Box()})
        for step in range(checkpointer.restore() + 1, 4):
            checkpointer.save(step)
        assert steps(tmp_path) == [1, 3]


def as_format_1(directory):
    """Leave out what the first release did not record."""
    for path in saved(directory):
        new = Manifest.read(path)
        (path / "manifest.json").unlink()
        Manifest(new.step, new.metric, new.world_size, new.files).write(path)


class TestFoldersWithNoRecord:
    def test_an_unknown_direction_raises_and_spares_both_ends(self, tmp_path):
        save_scores(tmp_path, keep=None)
        as_format_1(tmp_path)
        run = reopened(tmp_path, keep=1).save(6, metric=0).save(7, metric=1).save(8, 9)
        assert steps(tmp_path) == [1, 2, 3, 4, 5, 6, 7, 9]
        for ask in (lambda: run.restore("best"), lambda: export_weights(tmp_path, step="best")):
            with pytest.raises(ValueError, match="Pass best='min' or best='max'"):
                ask()
        assert Run(tmp_path, best="max").restore("best") == 7

    @pytest.mark.parametrize("options", [{}, {"keep": 1}], ids=str)
    def test_released_folders_take_further_saves(self, tmp_path, options):
        warnings.filterwarnings("ignore", ".*was saved by 2 ranks")
        folders = [path.parents[1] for path in RELEASED.glob("*/save-000004-step-4/manifest.json")]
        folders += Path(__file__).with_name("format-1").iterdir()
        assert len(folders) >= 6
        for folder in folders:
            directory = shutil.copytree(folder, tmp_path / folder.name)
            before, checkpointer = steps(directory), Checkpointer(directory, {}, **options)
            best, newest = checkpointer.restore("best"), checkpointer.restore()
            assert best == (2 if RELEASED in folder.parents else 12)
            if options:
                checkpointer.save(newest + 1)
            else:
                with pytest.warns(UserWarning, match="does not record how many"):
                    checkpointer.save(newest + 1)
            later = [newest + number for number in range(1, 6)]
            for step in later[1:]:
                Checkpointer(directory, {}).save(step)
            assert steps(directory) == before + later[-1 if options else 0 :]
            assert Checkpointer(directory, {}).restore("best") == best


class TestStartingAfresh:
    def test_beside_logs_and_data(self, tmp_path):
        for name in ("log.txt", "config.json", "manifest.json", "train.bin", "data.pt"):
            (tmp_path / name).touch()
        assert Run(tmp_path).restore() is None

    def test_not_in_one_checkpoint(self, tmp_path):
        Run(tmp_path).save(1200)
        renamed = shutil.copytree(saved(tmp_path)[0], tmp_path / "good")
        for path in (saved(tmp_path)[0], renamed, tmp_path / "save-000009-step-9"):
            with pytest.raises(ValueError, match=f"is one checkpoint.*above it, {tmp_path},"):
                Run(path).restore()

    def test_not_above_a_run(self, tmp_path):
        Run(tmp_path / "checkpoints").save(1)
        with pytest.raises(ValueError, match=f"but {tmp_path / 'checkpoints'} has"):
            Run(tmp_path).restore()

    @pytest.mark.parametrize(
        "name",
        [
            *("model.safetensors", "model-00001-of-00002.safetensors", "adapter_model.safetensors"),
            *("pytorch_model.bin", "checkpoint-500", "checkpoint.pth", "last.ckpt", "__0_0.distcp"),
        ],
    )
    def test_not_beside_what_another_library_saved(self, tmp_path, name):
        (tmp_path / name).touch()
        with pytest.raises(ValueError, match=f"holds '{name}', which no Checkpointer wrote"):
            Checkpointer(tmp_path, {"model": nn.ReLU()}).restore()

    @pytest.mark.parametrize("path", ["link", "link/run"])
    def test_not_through_a_dangling_link(self, tmp_path, path):
        (tmp_path / "link").symlink_to("scratch")
        with pytest.raises(FileNotFoundError, match="scratch"):
            Run(tmp_path / path).restore()
        assert names(tmp_path) == ["link"]

    def test_not_when_the_listing_fails_once(self, tmp_path, monkeypatch):
        def fail_once(path):
            monkeypatch.undo()
            raise FileNotFoundError(errno.ENOENT, "No such file or directory")

        Run(tmp_path).save(1)
        run = Run(tmp_path)
        monkeypatch.setattr(os, "listdir", fail_once)
        with pytest.raises(FileNotFoundError):
            run.restore()
        assert run.holds(-1) and run.restore() == 1

    def test_not_when_this_runs_checkpoints_have_vanished(self, tmp_path):
        run = Run(tmp_path / "run").save(1)
        shutil.rmtree(tmp_path / "run")
        with pytest.raises(FileNotFoundError, match="are gone"):
            run.restore()
