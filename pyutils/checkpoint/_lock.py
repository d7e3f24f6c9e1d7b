"""The lock that lets one process at a time save into a directory."""

import os
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl


# A directory's device and inode.
Key = tuple[int, int]


class DirectoryLock:
    """Held for as long as something refers to it. All writers in a process share one."""

    def __init__(self, directory: Path, key: Key) -> None:
        # Writers in this process take turns at changing the directory's entries, and leave the
        # checkpoints that the others are still writing alone.
        self.turn = threading.RLock()
        self.in_progress: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()
        # Another thread may be just about to release an earlier lock, whose descriptor this adopts.
        earlier = _descriptors.pop(key, None)
        descriptor = _lock(directory) if earlier is None else earlier[1]
        self._key, self._token = key, object()
        _descriptors[key] = self._token, descriptor
        # Not at exit, since an exit handler may still save.
        weakref.finalize(self, _release, key, self._token).atexit = False

    @property
    def is_held(self) -> bool:
        """False in a forked child."""
        return _is_current(self._key, self._token)


_held: weakref.WeakValueDictionary[Key, DirectoryLock] = weakref.WeakValueDictionary()
_descriptors: dict[Key, tuple[object, int | None]] = {}
_changing = threading.RLock()


def lock_directory(directory: Path) -> DirectoryLock:
    status = directory.stat()
    key = status.st_dev, status.st_ino
    with _changing:
        return _held.get(key) or _held.setdefault(key, DirectoryLock(directory, key))


def _is_current(key: Key, token: object) -> bool:
    return _descriptors.get(key, (None,))[0] is token


def _lock(directory: Path) -> int | None:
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


def _release(key: Key, token: object) -> None:
    with _changing:
        if _is_current(key, token) and (descriptor := _descriptors.pop(key)[1]) is not None:
            with suppress(OSError):  # Closing is not enough if a child has just been forked.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _drop_inherited_locks() -> None:
    global _changing
    _changing = threading.RLock()
    _held.clear()
    while _descriptors:
        if (descriptor := _descriptors.popitem()[1][1]) is not None:
            os.close(descriptor)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_drop_inherited_locks)
