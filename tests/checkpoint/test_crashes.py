"""`Checkpointer` against failing calls, kills and damaged files."""

import errno
import itertools
import os
import random
import shutil
import threading
import warnings
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from pyutils.checkpoint import _format
from tests.checkpoint.states import Run, saved, steps
from tests.faults import Disk, Killed, file_size_limit, flip_bit, kill_when_ready, names

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_the_order_of_syncs_renames_and_deletions(tmp_path):
    run = Run(tmp_path, keep=1).save(1)
    with Disk(tmp_path).watching() as disk:
        run.save(2)
    changes = [call for call in disk.calls if call[0] not in ("open", "listdir")]
    new, old = "save-000002-step-2.partial", "save-000001-step-1"
    *ordered, first, second, last = [call for call, _ in itertools.groupby(changes)]
    assert ordered == [
        ("mkdir", new),
        ("write", f"{new}/rank-0.pt"),
        ("fsync", f"{new}/rank-0.pt"),
        ("write", f"{new}/manifest.json"),
        ("fsync", f"{new}/manifest.json"),
        ("fsync", new),
        ("rename", new),
        ("fsync", "."),
        ("rename", old),
        ("fsync", "."),
    ]
    assert (first[0], second[0], last) == ("unlink", "unlink", ("rmdir", f"{old}.removed"))


@pytest.mark.parametrize("how", ["error", "kill", "background error"])
@pytest.mark.parametrize("step", [2, 3], ids=["same step", "next step"])
@pytest.mark.slow
def test_a_failure_of_every_call_in_turn(tmp_path, how, step):
    start = tmp_path / "start"
    Run(start, keep=1).save(1, metric=0.5).save(2)
    (start / "save-000003-step-3.partial").mkdir()
    (start / "save-000003-step-3.partial" / "rank-0.pt").write_text("left over")
    for n in itertools.count():
        directory = Path(shutil.copytree(start, tmp_path / str(n)))
        run = Run(directory, keep=1, background=how == "background error")
        run.checkpointer.restore()
        with (
            Disk(directory, n, kill=how == "kill").watching() as disk,
            warnings.catch_warnings(record=True),
            suppress(Killed),
        ):
            warnings.simplefilter("always")
            returned = False
            try:
                run.save(step).checkpointer.wait()
                returned = True
            except OSError as error:
                assert error.errno == errno.ENOSPC

        renamed = ("rename", f"save-000004-step-{step}.partial") in disk.calls[:n]
        assert Run(directory).restore() == (step if returned or renamed else 2), disk.calls[n]
        assert Run(directory).restore("best") == 1
        assert all(Run(directory).restore(kept) == kept for kept in steps(directory))
        Run(directory, keep=1).save(4)
        assert steps(directory) == [1, 4] and len(names(directory)) == 2
        if not disk.failed:
            break
    assert n > 25


def test_a_failure_of_every_call_while_restoring_changes_nothing(tmp_path):
    Run(tmp_path).save(1, 2)
    for n in itertools.count():
        run = Run(tmp_path)
        with Disk(tmp_path, n).watching() as disk:
            try:
                assert run.restore() == 2
            except OSError:
                assert run.holds(-1)
        if not disk.failed:
            break
    assert n >= 4


@pytest.mark.parametrize("fault", ["full disk", "unpicklable"])
def test_a_failed_save_prunes_nothing(tmp_path, fault):
    run = Run(tmp_path, size=500_000).save(8, 9, 10, 11)
    if fault == "full disk":
        with file_size_limit(1_000_000), pytest.raises(OSError) as caught:
            run.save(12)
        assert caught.value.errno == errno.EFBIG
        assert caught.value.filename.startswith(str(tmp_path))
    else:
        run.box.state = threading.Lock()
        with pytest.raises(TypeError, match="pickle"):
            run.checkpointer.save(12)
        run.fill(0)
    assert steps(tmp_path) == [9, 10, 11] and len(names(tmp_path)) == 3
    assert run.restore() == 11


def test_a_failure_to_prune_only_warns(tmp_path, monkeypatch):
    def refuse(path):
        raise PermissionError(errno.EACCES, "Permission denied", path)

    run = Run(tmp_path, keep=1).save(1)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="Step 2 is saved"):
        patch.setattr(os, "unlink", refuse)
        run.save(2)
    assert run.restore() == 2


def save_forever(ready, directory, progress, background):
    run = Run(directory, size=200_000, keep=1, background=background)
    start = run.restore() or 0
    ready()
    with open(progress, "ab", buffering=0) as log:
        for step in itertools.count(start + 1):
            run.save(step).checkpointer.wait()
            log.write(b"%d\n" % step)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.slow
def test_real_kills_at_random_moments(tmp_path, background):
    directory, progress = tmp_path / "run", tmp_path / "progress"
    Run(directory, size=200_000).save(0)
    progress.write_text("0\n")
    delays, restored = random.Random(0), 0
    for _ in range(12):
        delay = delays.uniform(0, 0.1)
        kill_when_ready(save_forever, directory, progress, background, delay=delay)
        finished = max(restored, int(progress.read_text().split()[-1]))
        restored = Run(directory, size=200_000).restore()
        assert restored in (finished, finished + 1)
    Run(directory, size=200_000, keep=1).save(restored + 1)
    assert len(names(directory)) == 1


def assert_falls_back(directory, path):
    with pytest.warns(UserWarning, match="damaged") as caught:
        assert Run(directory).restore() == 1
    [warning] = caught
    assert str(path) in str(warning.message)


@pytest.mark.parametrize("name", ["rank-0.pt", "manifest.json"])
class TestDamage:
    @pytest.fixture
    def path(self, tmp_path, name):
        Run(tmp_path).save(1, 2, metric=0.25)
        return saved(tmp_path)[-1] / name

    def test_flipped_bits(self, tmp_path, path):
        size = path.stat().st_size
        for offset in {*range(0, size, size // 150), size - 1}:
            flip_bit(path, offset, offset % 8)
            assert_falls_back(tmp_path, path)
            flip_bit(path, offset, offset % 8)
        assert Run(tmp_path).restore() == 2

    def test_cut_short_or_missing(self, tmp_path, path):
        size = path.stat().st_size
        for length in (size + 1, size - 1, size // 2, 1, 0):
            os.truncate(path, length)
            assert_falls_back(tmp_path, path)
        path.unlink()
        assert_falls_back(tmp_path, path)

    def test_all_damaged_raises_and_changes_nothing(self, tmp_path, path):
        for checkpoint in saved(tmp_path):
            flip_bit(checkpoint / path.name, 100)
        run = Run(tmp_path)
        for which in (None, "best", 2):
            with pytest.raises(RuntimeError, match=r"(?s)Every checkpoint.*damaged.*step-2"):
                run.restore(which)
        assert run.holds(-1) and steps(tmp_path) == [1, 2]

    def test_a_damaged_best_gives_the_second_best(self, tmp_path, path):
        Run(tmp_path).save(3, metric=0.125)
        flip_bit(saved(tmp_path)[-1] / path.name, 100)
        with pytest.warns(UserWarning, match="damaged.*step-3"):
            assert Run(tmp_path).restore("best") == 1

    def test_a_damaged_checkpoint_does_not_push_out_a_sound_one(self, tmp_path, path):
        flip_bit(path, 100)
        run = Run(tmp_path, keep=2, best="max")
        with pytest.warns(UserWarning, match="damaged"):
            run.restore()
        run.save(3, metric=1)
        assert run.restore(1) == 1


def test_a_flipped_bit_in_the_format_number_is_damage(tmp_path):
    Run(tmp_path).save(1, 2)
    path = saved(tmp_path)[-1] / "manifest.json"
    flip_bit(path, path.read_bytes().index(b'"format": 2') + 10, bit=0)
    assert b'"format": 3' in path.read_bytes()
    assert_falls_back(tmp_path, path)


def test_damage_is_found_even_if_torch_writes_no_crcs(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        Run(tmp_path).save(1, 2)
    finally:
        torch.serialization.set_crc32_options(True)
    assert Run(tmp_path).restore() == 2
    path = saved(tmp_path)[-1] / "rank-0.pt"
    flip_bit(path, path.read_bytes().index(b"\x00\x00\x00\x40" * 10))
    assert_falls_back(tmp_path, path)


def test_a_newer_format_is_refused_by_name_and_never_pruned(tmp_path, monkeypatch):
    run = Run(tmp_path, keep=1).save(1)
    with monkeypatch.context() as patch:
        patch.setattr(_format, "FORMAT", 3)
        Run(tmp_path).save(2)
    with pytest.raises(RuntimeError, match=r"step-2 has checkpoint format 3.*up to 2"):
        run.restore()
    run.save(3, 4)
    assert steps(tmp_path) == [2, 4]
