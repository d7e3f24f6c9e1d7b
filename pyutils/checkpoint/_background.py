"""The thread that writes a background save, and the process group that it talks through."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from pyutils._core.ranks import Group, gather_objects, get_world_size, is_enabled
from pyutils._core.torch_compat import group_timeout
from pyutils._core.warnings import warn


class Background:
    """Runs one job at a time on a thread that the interpreter waits for before it exits."""

    def __init__(self) -> None:
        self._job: _Job | None = None
        self._errors: list[BaseException] = []
        self._group: Group = None
        self._destroy_group: weakref.finalize | None = None
        weakref.finalize(self, _warn_of_unseen, self._errors)

    @property
    def is_busy(self) -> bool:
        return self._job is not None and not self._job.is_finished

    def group_beside(self, group: Group) -> Group:
        """Return a group of the same ranks, so that training's collectives keep their order."""
        if not is_enabled():
            return group
        if self._group is None:
            self._group = _new_gloo_group(group)
            self._destroy_group = weakref.finalize(self, _destroy, self._group)
            self._destroy_group.atexit = False
        return self._group

    def start(self, function: Callable[[], None]) -> None:
        job = _Job(function, self._errors)
        job.start()
        self._job = job

    def finish(self) -> None:
        """Wait for the job and raise its error. An interrupted wait can be taken up again."""
        while (job := self._job) is not None:
            job.wait()
            if self._job is job:  # A signal's handler may have started another.
                self._job = None
                job.join()
        if self._errors:
            raise self._errors.pop()

    def close(self) -> None:
        if self._destroy_group is not None:
            self._destroy_group()
        self._group = self._destroy_group = None


class _Job(threading.Thread):
    def __init__(self, function: Callable[[], None], errors: list[BaseException]) -> None:
        super().__init__(name="Checkpointer", daemon=False)
        self._functions, self._errors = [function], errors
        self._running = threading.Lock()
        self._running.acquire()
        self.is_finished = False

    def run(self) -> None:
        try:
            self._functions.pop()()  # Its copy of the state goes as soon as it returns.
        except BaseException as error:
            self._errors.append(error)
        self.is_finished = True
        self._running.release()

    def wait(self) -> None:
        # Not `join`: once that is interrupted, Python before 3.13 takes the thread for finished.
        # The timeout is for a signal's handler that waits too, and takes the lock first.
        while not self.is_finished:
            self._running.acquire(timeout=0.1)


def _new_gloo_group(like: Group) -> Group:
    group = like or dist.group.WORLD
    ranks = dist.get_process_group_ranks(group)
    options: dict = {"use_local_synchronization": len(ranks) < get_world_size()}
    if ranks != sorted(ranks):
        options["sort_ranks"] = False
    try:
        beside: Any = dist.new_group(ranks, group_timeout(group), "gloo", **options)
        gather_objects(None, beside)  # Else one rank could close it while another still connects.
    except RuntimeError as error:
        raise RuntimeError(
            f"Background saves need a gloo group, and making it failed: {error}\n"
            "Set GLOO_SOCKET_IFNAME to the network interface that joins the machines, such as "
            "eth0, or use background=False."
        ) from error
    return beside


def _destroy(group: Group) -> None:
    with suppress(ValueError):  # It went with the default group.
        dist.destroy_process_group(group)


def _warn_of_unseen(errors: list[BaseException]) -> None:
    for error in errors:
        warn(f"A background save failed and nobody waited for it: {error}")
