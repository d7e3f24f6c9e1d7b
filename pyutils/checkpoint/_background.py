"""The thread of a background save, its process group, and its failure at exit."""

import dataclasses
import multiprocessing.util
import os
import sys
import threading
import traceback
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from pyutils._core.ranks import Group, Ranks, gather_results, get_rank, get_world_size
from pyutils._core.torch_compat import group_timeout, store_prefix


class Background:
    """Runs one save at a time on a thread, which has a process group of its own."""

    def __init__(self) -> None:
        self._job: _Job | None = None
        self._group: Group = None
        self._destroy_group: weakref.finalize | None = None

    @property
    def is_busy(self) -> bool:
        return self._job is not None and not self._job.is_finished

    @property
    def has_failed(self) -> bool:
        return self._job is not None and self._job.error is not None

    def on_gloo(self, ranks: Ranks) -> Ranks:
        """Return ``ranks`` in another group, so that training's collectives keep their order."""
        if self._group is None:
            self._group = _new_gloo_group(ranks)
            self._destroy_group = weakref.finalize(self, _destroy, self._group)
            self._destroy_group.atexit = False
        return dataclasses.replace(ranks, group=self._group, device=None)

    def start(self, function: Callable[[], None]) -> None:
        job = _Job(function, self._group)
        job.start()
        self._job = job

    def finish(self) -> None:
        """Wait for the job and raise its error. An interrupted wait can be taken up again."""
        while (job := self._job) is not None:
            job.wait()
            if self._job is job:  # A signal's handler may have started another.
                self._job = None
                job.at_exit.cancel()
                job.join()
                if job.error is not None:
                    raise job.error

    def close(self) -> None:
        if self._destroy_group is not None:
            self._destroy_group()
        self._group = self._destroy_group = None


class _Job(threading.Thread):
    def __init__(self, function: Callable[[], None], group: Group) -> None:
        super().__init__(name="Checkpointer", daemon=False)
        self._work = [(function, group)]
        self._running = threading.Lock()
        self._running.acquire()
        self.is_finished = False
        self.error: BaseException | None = None
        # Unlike `atexit`, this also runs in a process that `multiprocessing` has forked.
        self.at_exit = multiprocessing.util.Finalize(None, self._fail_exit, exitpriority=-1000)

    def run(self) -> None:
        function, group = self._work.pop()
        try:
            function()
        except BaseException as error:
            self.error = error
            if group is not None and isinstance(error, RuntimeError) and "gloo" in str(error):
                _disconnect(group)
        del function  # It holds the copy of the state.
        self.is_finished = True
        self._running.release()

    def wait(self) -> None:
        # Not `join`: once that is interrupted, Python before 3.13 takes the thread for finished.
        # The timeout is for a signal's handler that waits too, and takes the lock first.
        while not self.is_finished:
            self._running.acquire(timeout=0.1)

    def _fail_exit(self) -> None:
        """End the process with a non-zero status if the save failed and nobody has heard."""
        if self.ident is not None:
            self.wait()
        if self.error is not None:
            traceback.print_exception(self.error)
            print(
                "A background save failed, and nobody waited for it.", file=sys.stderr, flush=True
            )
            if multiprocessing.parent_process() is not None:
                sys.stdout.flush()
                os._exit(1)
            sys.stderr = _FailsLastFlush(sys.stderr)


class _FailsLastFlush:
    """Makes Python exit with status 120. `os._exit` would skip exit handlers and lose buffers."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        if name == "flush" and sys.is_finalizing():
            self._stream.flush()
            raise OSError("a background save failed")
        return getattr(self._stream, name)


def _disconnect(group: Group) -> None:
    """Close a gloo group's connections, so that no peer waits for this rank until its timeout.

    Only a dead rank's neighbours see it die. gloo has no abort, but closes all after a timeout.
    """
    for peer in set(range(get_world_size(group))) - {get_rank(group)}:
        with suppress(RuntimeError):
            receipt: Any = dist.irecv(torch.empty(1, device="cpu"), group=group, group_src=peer)
            receipt.wait(timedelta(milliseconds=1))


def _new_gloo_group(like: Ranks) -> Group:
    # After a restart, torchrun's store still has the dead ranks' addresses under the group's name.
    prefix = like.first(lambda: uuid.uuid4().hex)
    group = like.group or dist.group.WORLD
    ranks = dist.get_process_group_ranks(group)
    options: dict = {"use_local_synchronization": len(ranks) < get_world_size()}
    if ranks != sorted(ranks):
        options["sort_ranks"] = False
    try:
        with store_prefix(prefix):
            gloo: Any = dist.new_group(ranks, group_timeout(group), "gloo", **options)
        gather_results(lambda: None, gloo)  # Or a rank could close it while another connects.
    except RuntimeError as error:
        raise RuntimeError(
            f"Background saves need a gloo group, and making it failed: {error}\n"
            "Set GLOO_SOCKET_IFNAME to the network interface that joins the machines, such as "
            "eth0, or use background=False."
        ) from error
    return gloo


def _destroy(group: Group) -> None:
    with suppress(ValueError):  # It went with the default group.
        dist.destroy_process_group(group)
