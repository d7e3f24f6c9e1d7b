"""Installs every patch, here and in worker processes, and takes them out again."""

import multiprocessing
from contextlib import ExitStack
from multiprocessing import reduction
from types import ModuleType
from typing import Any

from pyutils.patching import _diffusers, _report, _timm, _torch, _torch_ema, _transformers
from pyutils.patching._imports import ImportWatcher

REPLACEMENTS = [
    replacement
    for library in (_diffusers, _timm, _torch_ema, _transformers)
    for replacement in library.REPLACEMENTS
]


def _inherited_settings() -> dict[str, Any]:
    """What multiprocessing copies into each new process, by pickling if it is spawned."""
    return multiprocessing.current_process()._config  # type: ignore[attr-defined]


class PatchHandle:
    """What `patch` returns."""

    def __init__(self, log: _report.WorkerLog) -> None:
        global _installed
        _installed = self
        self._log = log
        self._users = 0
        self._last_report: str | None = None
        self._undo = undo = ExitStack()
        undo.callback(_report.counts.clear)
        undo.callback(_report.notes.clear)
        undo.enter_context(log.file)
        _inherited_settings()[__name__] = self
        undo.callback(lambda: _inherited_settings().pop(__name__, None))
        _torch.install(undo)
        undo.callback(ImportWatcher({r.module for r in REPLACEMENTS}, self._patch_module).close)

    def _patch_module(self, module: ModuleType) -> None:
        for replacement in REPLACEMENTS:
            if replacement.module == module.__name__:
                replacement.install(module, self._undo)

    def report(self) -> str:
        """For each call, how many ran on the kernels, and how many were left alone and why."""
        return self._last_report or _report.describe(*self._log.read())

    def remove(self) -> None:
        """Give every library its own code back. The report stays as it is."""
        global _installed
        if _installed is self:
            _installed, self._last_report = None, self.report()
            self._undo.close()

    def __enter__(self) -> "PatchHandle":
        return self

    def __exit__(self, *exception: object) -> None:
        # A block inside a run that was patched already leaves it patched.
        self._users -= 1
        if not self._users:
            self.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        multiprocessing.context.assert_spawning(self)
        if _installed is not self:
            return type(None), ()
        return _patch_worker, (reduction.DupFd(self._log.file.fileno()),)


_installed: PatchHandle | None = None


def patch() -> PatchHandle:
    """Send calls to torch, timm, diffusers, torch_ema and transformers to the kernels.

    Each call gives the library's own result, up to rounding, or is left to the library. Libraries
    are patched whether they are imported before or after, and so are worker processes started
    after. ``python -m pyutils run script.py`` does this for a script that stays unchanged.

    Returns:
        A context manager with ``report()``, which gives text, and ``remove()``. While the patch is
        on, another call returns the same one.

    Example:
        >>> logits, target = torch.randn(64, 5000), torch.randint(5000, (64,))
        >>> with pyutils.patch() as handle:
        ...     loss = nn.CrossEntropyLoss()(logits, target)
        >>> "cross_entropy" in handle.report()
        True
    """
    handle = _installed or PatchHandle(_report.WorkerLog())
    handle._users += 1
    return handle


def _patch_worker(shared: Any) -> PatchHandle:
    if _installed is not None:  # The script's own call, made again when the worker imported it.
        _installed.remove()
    log = _report.WorkerLog(shared.detach())
    log.start_worker()
    PatchHandle(log)
    return patch()
