import errno
import itertools
import os
import stat
import threading
import time
from contextlib import suppress

import pytest

from pyutils._core.atomic import Replacement, atomic_write, make_directories
from tests.faults import Disk, Killed, file_size_limit, kill_when_ready, names

NEW = b"new" * 10_000


@pytest.fixture
def target(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    return path


def write(path, data=NEW):
    with atomic_write(path) as file:
        file.write(data)


def test_syncs_the_file_before_the_rename_and_the_directory_after(target):
    with Disk(target.parent).watching() as disk:
        write(target)
    steps = [call for call in disk.calls if call[0] in ("write", "fsync", "replace")]
    sibling = steps[0][1]
    assert sibling != "file"
    assert steps == [("write", sibling), ("fsync", sibling), ("replace", sibling), ("fsync", ".")]


@pytest.mark.parametrize("kill", [False, True])
def test_a_failure_of_any_call_leaves_the_old_file_or_the_new(target, kill):
    outcomes = set()
    for n in itertools.count():
        write(target, b"old")
        assert names(target.parent) == ["file"]
        with Disk(target.parent, n, kill).watching() as disk, suppress(Killed):
            try:
                write(target)
            except OSError as error:
                assert error.errno == errno.ENOSPC and error.filename is not None
        outcomes.add(target.read_bytes())
        assert kill or names(target.parent) == ["file"]
        if not disk.failed:
            break
    assert outcomes == {b"old", NEW} and n >= 6


def test_a_write_that_the_kernel_refuses_names_the_target(target):
    with file_size_limit(1000), pytest.raises(OSError) as caught:
        write(target)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(target))
    assert target.read_bytes() == b"old" and names(target.parent) == ["file"]


def write_half(ready, path):
    with atomic_write(path) as file:
        file.write(NEW)
        ready()
        time.sleep(60)


def test_the_next_write_removes_what_a_killed_writer_left(target):
    (target.parent / ".file.mine.partial").touch()
    kill_when_ready(write_half, target)
    assert target.read_bytes() == b"old" and len(names(target.parent)) == 3
    write(target)
    assert names(target.parent) == [".file.mine.partial", "file"]


def test_a_live_writer_is_left_alone(target):
    with atomic_write(target) as first:
        first.write(b"first")
        write(target, b"second")
    assert target.read_bytes() == b"first"


def test_new_files_follow_the_umask_and_old_ones_keep_their_mode(tmp_path):
    path = tmp_path / "file"
    umask = os.umask(0o027)
    try:
        write(path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        path.chmod(0o604)
        write(path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o604
    finally:
        os.umask(umask)


def test_a_write_protected_file_is_refused(target, monkeypatch):
    target.chmod(0o444)
    if os.geteuid() == 0:  # root may write anything.
        monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(PermissionError, match=str(target)):
        write(target)
    assert target.read_bytes() == b"old"


@pytest.mark.parametrize("dangling", [False, True])
def test_follows_symlinks(target, dangling):
    link = target.with_name("link")
    link.symlink_to(target.name)
    if dangling:
        target.unlink()
    write(link)
    assert link.is_symlink() and target.read_bytes() == NEW


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)
    reader.start()
    write(pipe)
    reader.join(30)
    assert received == [NEW] and pipe.is_fifo()
    with pytest.raises(OSError, match="Not a regular file"):
        Replacement(pipe)


def test_the_longest_name_works(tmp_path):
    path = tmp_path / ("é" * 127)
    write(path)
    assert path.read_bytes() == NEW


def test_errors_name_the_target(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        write(tmp_path / "absent" / "file")
    assert caught.value.filename == str(tmp_path / "absent" / "file")
    with pytest.raises(IsADirectoryError, match=str(tmp_path)):
        write(tmp_path)


def test_a_file_system_that_cannot_sync_directories_still_works(target, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    write(target)
    assert target.read_bytes() == NEW


def test_new_directories_are_synced_into_their_parents(tmp_path):
    with Disk(tmp_path).watching() as disk:
        make_directories(tmp_path / "a" / "b")
    assert [path for call, path in disk.calls if call == "fsync"] == [".", "a"]
