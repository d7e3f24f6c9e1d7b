"""The lock that keeps a second process from saving into a directory."""

import os
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl


_Inode = tuple[int, int]


class DirectoryLock:
    """An ``flock``, held for as long as something refers to it. A process's writers share one."""

    def __init__(self, directory: Path, key: _Inode) -> None:
        # Writers in this process change the directory's entries one at a time, and leave the
        # checkpoints that the others are still writing alone.
        self.mutex = threading.RLock()
        self.in_progress: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()
        # Another thread may be just about to release an earlier lock, whose descriptor this adopts.
        earlier = _descriptors.pop(key, None)
        descriptor = _flock(directory) if earlier is None else earlier[1]
        self._key, self._token = key, object()
        _descriptors[key] = self._token, descriptor
        # Not at exit, since an exit handler may still save.
        weakref.finalize(self, _release, key, self._token).atexit = False

    @property
    def is_held(self) -> bool:
        """False in a forked child."""
        return _is_current(self._key, self._token)


_held: weakref.WeakValueDictionary[_Inode, DirectoryLock] = weakref.WeakValueDictionary()
_descriptors: dict[_Inode, tuple[object, int | None]] = {}
_changing_locks = threading.RLock()


def lock_directory(directory: Path) -> DirectoryLock:
    """Return this process's lock on ``directory``, or raise if another process has one."""
    status = directory.stat()
    key = status.st_dev, status.st_ino
    with _changing_locks:
        return _held.get(key) or _held.setdefault(key, DirectoryLock(directory, key))


def _is_current(key: _Inode, token: object) -> bool:
    return _descriptors.get(key, (None,))[0] is token


def _flock(directory: Path) -> int | None:
    if sys.platform == "win32":
        return None
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise RuntimeError(
            f"Another live process is saving checkpoints into {directory}. Stop that run, or give "
            "each run a directory of its own."
        ) from None
    except OSError:
        pass  # The file system has no locks.
    return descriptor


def _release(key: _Inode, token: object) -> None:
    with _changing_locks:
        if _is_current(key, token) and (descriptor := _descriptors.pop(key)[1]) is not None:
            with suppress(OSError):  # Closing is not enough if a child has just been forked.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _drop_inherited_locks() -> None:
    global _changing_locks
    _changing_locks = threading.RLock()
    _held.clear()
    while _descriptors:
        if (descriptor := _descriptors.popitem()[1][1]) is not None:
            os.close(descriptor)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_drop_inherited_locks)
