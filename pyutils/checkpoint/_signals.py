"""Signals: noting them for `Checkpointer.due`, and keeping them away from saves and workers."""

import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

import torch

from pyutils._core.torch_compat import WORKER_LOOP

_ALL_SIGNALS: tuple[int, ...] = tuple(signal.valid_signals())


class SignalFlag:
    """A handler that only notes that one of ``signals`` has come."""

    def __init__(self, signals: Iterable[int]) -> None:
        self.signals = _check_signals(signals)
        self.received: list[int] = []
        self._had_ctrl_c = False
        self._previous: dict[int, Any] = {}
        self._patches = ExitStack()
        self._pid = os.getpid()
        self._is_installed = torch.tensor(False, device="cpu")  # Workers share its memory.

    def install(self) -> None:
        if self.signals and threading.current_thread() is not threading.main_thread():
            raise RuntimeError("only the main thread can enter a Checkpointer that has signals")
        self._pid, self._had_ctrl_c, self.received = os.getpid(), False, []
        for number in self.signals:
            self._previous.setdefault(number, signal.signal(number, self))
        if self.signals and hasattr(signal, "pthread_sigmask"):
            start = BaseProcess.start
            self._patches.callback(setattr, BaseProcess, "start", start)
            BaseProcess.start = lambda process: self._start(process, start)  # type: ignore
        self._mark(True)

    def uninstall(self) -> None:
        self._mark(False)
        self._patches.close()
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def pass_on(self) -> None:
        """Give the signals that nobody has acted on to the handlers that are now in place."""
        for number in dict.fromkeys(self.received):
            signal.raise_signal(number)

    def worker_init_fn(self) -> Callable[[int], None]:
        return functools.partial(_shield_worker, self.signals, self._is_installed.share_memory_())

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:
            # A forked child inherits the handler, and must stay as easy to end as it was.
            signal.signal(number, self._previous.get(number) or signal.SIG_DFL)
            signal.raise_signal(number)
            return
        self.received.append(number)
        if number == signal.SIGINT:
            if self._had_ctrl_c:
                raise KeyboardInterrupt
            self._had_ctrl_c = True

    def _start(self, process: Any, start: Callable[[Any], None]) -> None:
        """Start a loader's worker with the signals blocked, so that they cannot end it early.

        ``worker_init_fn`` comes too late: a spawned worker first spends seconds on its imports.
        """
        target: Any = getattr(process, "_target", None)
        if getattr(target, "__name__", None) != WORKER_LOOP or os.getpid() != self._pid:
            return start(process)
        process._target = functools.partial(_run_worker, self.worker_init_fn(), target)
        if (process._start_method or multiprocessing.get_start_method()) == "forkserver":
            # The server would die of the signal, and its workers end when it does.
            process._Popen = multiprocessing.get_context("spawn").Process._Popen  # type: ignore
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self.signals)
        try:
            return start(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _mark(self, is_installed: bool) -> None:
        with torch.inference_mode():
            self._is_installed.fill_(is_installed)


def _check_signals(signals: Any) -> tuple[signal.Signals, ...]:
    try:
        numbers = [signals] if isinstance(signals, int) else signals
        checked = tuple(dict.fromkeys(map(signal.Signals, numbers)))
    except (TypeError, ValueError):
        raise ValueError(
            f"signals must be signals such as (signal.SIGTERM,), got {signals!r}"
        ) from None
    if uncatchable := [number.name for number in checked if number.name in ("SIGKILL", "SIGSTOP")]:
        raise ValueError(f"signals holds {uncatchable[0]}, which no process can handle")
    return checked


def _run_worker(shield: Callable[[int], None], loop: Callable[..., None], *args: Any) -> None:
    shield(0)
    loop(*args)


def _shield_worker(signals: tuple[int, ...], is_installed: torch.Tensor, worker_id: int) -> None:
    """Let a loader's worker outlive ``signals``, unless its parent sent them to end it."""
    # Under a fork server this is not the process that `os.getppid` gives.
    parent = getattr(multiprocessing.parent_process(), "pid", None)

    def handle_unknown_sender(*_: object) -> None:
        # As on macOS, or when a thread that a library started earlier catches the signal. A
        # parent that is about to exit, and waits for its workers, has left its `with` block.
        if not is_installed:
            os._exit(0)

    def watch_senders() -> None:
        while not hasattr(signal, "sigwaitinfo"):
            handle_unknown_sender(signal.sigwait(signals))
        while signal.sigwaitinfo(signals).si_pid != parent:
            pass
        os._exit(0)

    for number in signals:
        signal.signal(number, handle_unknown_sender)
    if signals and hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        threading.Thread(target=watch_senders, daemon=True).start()


@contextmanager
def handlers_postponed(*, even_ctrl_c: bool = False) -> Iterator[None]:
    """Run the program's own signal handlers after the block, since they may save or exit."""
    handlers: dict[int, Any] = {}
    pending: dict[int, FrameType | None] = {}
    postponing_in: int | None = os.getpid()

    def postpone(number: int, frame: FrameType | None) -> None:
        if postponing_in == os.getpid():
            pending[number] = frame
        else:
            handlers[number](number, frame)

    try:
        if threading.current_thread() is threading.main_thread():
            for number in _ALL_SIGNALS:
                handler = signal.getsignal(number)
                interrupts = handler is signal.default_int_handler or type(handler) is SignalFlag
                if callable(handler) and (even_ctrl_c or not interrupts):
                    handlers[number] = handler
                    signal.signal(number, postpone)
        yield
    finally:
        postponing_in = None
        for number, handler in handlers.items():
            if signal.getsignal(number) is postpone:  # A loader that starts installs its own.
                signal.signal(number, handler)
        while pending:
            number = next(iter(pending))
            handlers[number](number, pending.pop(number))
