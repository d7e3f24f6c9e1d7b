"""Making file operations fail, and watching their order."""

import builtins
import errno
import io
import multiprocessing
import os
import resource
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import support.ranks  # noqa: F401 (sets up the fork server)


class Killed(BaseException):
    """Stands for a kill: from here on no file operation happens, so nothing is cleaned up."""


class Disk:
    """Records file operations under ``root`` as (name, path), and can fail the Nth.

    ``error`` is an errno or an exception class. With ``reads``, each read and stat counts too.
    """

    def __init__(self, root, fail_at=None, kill=False, *, error=errno.ENOSPC, reads=False):
        self.root, self.fail_at, self.kill = str(root), fail_at, kill
        self.error, self.reads = Killed if kill else error, reads
        self.calls = []
        self._descriptors = {}

    @property
    def failed(self):
        return self.fail_at is not None and len(self.calls) > self.fail_at

    def touch(self, operation, path):
        path = self._descriptors.get(path, path)
        if isinstance(path, int) or not str(path).startswith(self.root):
            return
        if self.kill and self.failed:
            raise Killed
        self.calls.append((operation, os.path.relpath(path, self.root)))
        if len(self.calls) - 1 == self.fail_at:
            error = self.error
            raise OSError(error, os.strerror(error)) if isinstance(error, int) else error

    @contextmanager
    def watching(self):
        with pytest.MonkeyPatch.context() as patch:
            for name in ("open", "fsync", "rename", "replace", "mkdir", "rmdir", "unlink"):
                patch.setattr(os, name, self._watched(name))
            for name in ("listdir", "stat") if self.reads else ("listdir",):
                patch.setattr(os, name, self._watched(name))
            patch.setattr(builtins, "open", self._open)
            yield self

    def _watched(self, name):
        real = getattr(os, name)

        def call(path, *args, **kwargs):
            self.touch(name, path)
            result = real(path, *args, **kwargs)
            if name == "open":
                self._descriptors[result] = path
            return result

        return call

    def _open(self, path, mode="r", *args, **kwargs):
        self.touch("open", path)
        if "x" not in mode and not (self.reads and mode in ("rb", "wb")):
            return io.open(path, mode, *args, **kwargs)  # noqa: UP020
        disk = self

        class WatchedFile(io.FileIO):
            def write(self, data):
                disk.touch("write", path)
                return super().write(data)

            def readinto(self, buffer):
                disk.touch("read", path)
                return super().readinto(buffer)

            def readall(self):
                disk.touch("read", path)
                return super().readall()

        raw = WatchedFile(path, mode)
        self._descriptors[raw.fileno()] = path
        if mode == "rb":
            return io.BufferedReader(raw)
        return io.BufferedRandom(raw) if "+" in mode else io.BufferedWriter(raw)


@contextmanager
def mounted(kind):
    """Refuse the renames that a "gcsfuse" or an S3 "mountpoint" folder does. A "disk" takes all."""
    real = os.replace

    def rename(source, target):
        if kind == "mountpoint" or (kind == "gcsfuse" and os.path.isdir(source)):
            code = errno.EMFILE if kind == "gcsfuse" else errno.ENOSYS
            raise OSError(code, os.strerror(code), os.fspath(source))
        real(source, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "rename", rename)
        patch.setattr(os, "replace", rename)
        yield


@contextmanager
def file_size_limit(size):
    """Let the kernel refuse writes past ``size`` bytes, as it would on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def kill_when_ready(function, *args, delay=0.0):
    """Run ``function(ready, *args)`` in a child, and kill it ``delay`` after it calls ready()."""
    context = multiprocessing.get_context("forkserver")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(sender, function, args))
    process.start()
    sender.close()
    try:
        assert receiver.poll(60), "the child never became ready"
        receiver.recv()
        time.sleep(delay)
        assert process.is_alive()
    finally:
        process.kill()
        process.join()


def _child(sender, function, args):
    function(lambda: sender.send(None), *args)


def flip_bit(path, offset, bit=0):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ (1 << bit)]))


def names(directory):
    return sorted(path.name for path in Path(directory).iterdir())
