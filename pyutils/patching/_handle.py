"""Installs every patch, here and in worker processes, and takes them out again."""

import multiprocessing
from contextlib import ExitStack
from multiprocessing import reduction
from typing import Any

from pyutils.patching import _diffusers, _report, _timm, _torch, _torch_ema, _transformers
from pyutils.patching._imports import ImportWatcher

_LIBRARIES = (_diffusers, _timm, _torch_ema, _transformers)
REPLACEMENTS = [replacement for library in _LIBRARIES for replacement in library.REPLACEMENTS]


class PatchHandle:
    """What `patch` returns."""

    installed: "PatchHandle | None" = None

    def __init__(self, log: _report.WorkerLog) -> None:
        PatchHandle.installed = self
        self._log, self._users, self._last_report = log, 1, ""
        self._undo = undo = ExitStack()
        undo.callback(log.close)
        # multiprocessing copies this into each new process, by pickling if it is spawned.
        inherited = multiprocessing.current_process()._config  # type: ignore[attr-defined]
        inherited[__name__] = self
        undo.callback(inherited.pop, __name__)
        _torch.install(undo)
        ImportWatcher(REPLACEMENTS, undo)

    def report(self) -> str:
        """For each call, how many ran on the kernels, and how many were left alone and why."""
        return self._last_report or self._log.describe()

    def remove(self) -> None:
        """Give every library its own code back. The report stays as it is."""
        if PatchHandle.installed is self:
            PatchHandle.installed, self._last_report = None, self.report()
            self._undo.close()

    def __enter__(self) -> "PatchHandle":
        return self

    def __exit__(self, *exception: object) -> None:
        self._users -= 1  # A block inside a run that was patched already leaves it patched.
        if not self._users:
            self.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        multiprocessing.context.assert_spawning(self)
        if PatchHandle.installed is not self:
            return type(None), ()
        return _patch_worker, (reduction.DupFd(self._log.file.fileno()),)


def patch() -> PatchHandle:
    """Send calls to torch, timm, diffusers, torch_ema and transformers to the kernels.

    Each call gives the library's own result, up to rounding, or is left to the library. Libraries
    are patched whether they are imported before or after, and so are worker processes started
    after. ``python -m pyutils run script.py`` does this for a script that stays unchanged.

    Returns:
        A context manager with ``report()``, which gives text, and ``remove()``. While the patch is
        on, another call returns the same one.

    Example:
        >>> with pyutils.patch() as handle:
        ...     loss = torch.nn.CrossEntropyLoss()(torch.randn(64, 5000), torch.arange(64))
        >>> "cross_entropy" in handle.report()
        True
    """
    if PatchHandle.installed is None:
        return PatchHandle(_report.WorkerLog())
    PatchHandle.installed._users += 1
    return PatchHandle.installed


def _patch_worker(shared: Any) -> PatchHandle:
    if PatchHandle.installed is not None:  # by the script, when the worker imported it
        PatchHandle.installed.remove()
    return PatchHandle(_report.WorkerLog(shared.detach()))
