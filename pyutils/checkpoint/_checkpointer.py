"""Checkpoints that survive a crash or a preemption, and resume a run exactly."""

import functools
import importlib
import math
import pickle
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import EllipsisType
from typing import Any, Literal, TypeVar

import torch

from pyutils._core.applied import trained_weights
from pyutils._core.checks import check_choice, check_int, check_number
from pyutils._core.paths import StrPath, as_path
from pyutils._core.random_state import get_random_state, set_random_state
from pyutils._core.ranks import Group, Ranks, exchange_device, get_rank, get_world_size
from pyutils._core.serialization import DamagedCheckpointError
from pyutils._core.sharding import is_dtensor
from pyutils._core.warnings import warn
from pyutils.checkpoint import _catalog
from pyutils.checkpoint._background import Background
from pyutils.checkpoint._catalog import Checkpoint, Entry, list_directory
from pyutils.checkpoint._format import Manifest, NewerFormatError, Record
from pyutils.checkpoint._objects import Model, Optim, Stateful, wrap
from pyutils.checkpoint._restoring import Restore
from pyutils.checkpoint._saving import Save
from pyutils.checkpoint._signals import SignalFlag, handlers_postponed
from pyutils.checkpoint._store import Store
from pyutils.checkpoint._tensors import sharded_tensors

Kind = TypeVar("Kind", bound=Stateful)


class Checkpointer:
    """Saves ``objects`` and the random state into ``directory``, and brings them back.

    After a kill or an error at any moment, `restore` gives the last finished checkpoint, whole.
    In a process group every rank makes each call, and all see the same directory. The directory
    records ``keep``, ``keep_every`` and ``best``, and one that is not given follows the record.

    Args:
        directory: Where the checkpoints go. Only one process may save there at a time.
        objects: By name, anything with ``state_dict`` and ``load_state_dict``. A plain dict is
            restored in place, and None is skipped.
        keep: How many of the newest steps to keep, at first 3. None keeps all.
        best: Whether the best metric, which is kept too, is the lowest (at first) or the highest.
        background: Let `save` return once it has copied the state to host memory.
        keep_every: Steps that are multiples of this are kept too.
        frozen: False leaves out parameters that need no gradient and have not changed since now,
            if the directory is empty or its newest checkpoint left them out too.
        interval: The seconds between saves, for `due`.
        signals: The signals that make a save `due`. They are handled inside ``with`` only.
        group: The ranks that save together. By default all of them.

    Attributes:
        interrupted: Set by `due` on every rank, once one of them has had a signal.

    Example:
        >>> model = torch.nn.Linear(2, 1)
        >>> with pyutils.Checkpointer("run", {"model": model}) as checkpointer:
        ...     for step in range((checkpointer.restore() or 0) + 1, 6):
        ...         checkpointer.save(step, metric=abs(step - 1))
        >>> [checkpoint.step for checkpoint in checkpointer.checkpoints()]
        [1, 3, 4, 5]
    """

    def __init__(
        self,
        directory: StrPath,
        objects: Mapping[str, Any],
        *,
        keep: int | EllipsisType | None = ...,
        best: Literal["min", "max"] | EllipsisType = ...,
        background: bool = False,
        keep_every: int | EllipsisType | None = ...,
        frozen: bool = True,
        interval: float | None = None,
        signals: Iterable[int] = (),
        group: Group = None,
    ) -> None:
        self._kinds = wrap(objects)
        self._objects = {name: kind.item for name, kind in self._kinds.items()}
        given: dict[str, Any] = {}
        for name, count in ("keep", keep), ("keep_every", keep_every):
            if count is not ...:
                given[name] = None if count is None else check_int(name, count, 1)
        if best is not ...:
            check_choice("best", best, ("min", "max"))
            given["best"] = best
        check_choice("frozen", frozen, (True, False))
        self._interval = None if interval is None else check_number("interval", interval, 0)
        self._signals = SignalFlag(signals)
        if get_rank(group) < 0:
            raise ValueError(f"rank {get_rank()} is not in the Checkpointer's group")
        self._group = group
        self._store = Store(as_path(directory, "directory").absolute(), given)

        self.interrupted = False
        self._last_save = time.monotonic()
        self._steps_at_last_due = 0
        self._mutex = threading.RLock()
        self._is_in_call = self._has_checked_frozen = False
        self._last_refusal: str | None = None
        self._abandoned: list[str] = []
        self._frozen: dict[str, dict[str, str]] = {}
        for model in () if frozen else self._of_kind(Model):
            state = model.state()
            self._frozen[model.name] = model.frozen_digests(state, state)
        self._background = Background() if background else None
        if self._background is not None and (ranks := self._ranks("__init__")).size > 1:
            self._background.on_gloo(ranks)  # If the group cannot be made, say so before training.

    def save(self, step: int, metric: float | torch.Tensor | None = None) -> None:
        """Write a checkpoint, then delete those that it supersedes.

        This first waits for any background save, and raises that one's error instead of saving.

        Args:
            step: The same on every rank. `restore` returns it.
            metric: Rank 0's decides which checkpoint is best. A DTensor is reduced first.
        """
        with self._call("save") as ranks:
            record = Record()
            save = Save(record)
            is_split = is_dtensor(metric) and not all(p.is_replicate() for p in metric.placements)  # type: ignore[union-attr]

            def capture() -> tuple[int, float | None, bool, bool, dict[str, bytes]]:
                label = check_int("step", step, 0), None if is_split else _as_float(metric)
                self._capture(record)
                layouts = save.gpu_layouts() if ranks.size > 1 else {}
                return *label, is_split, bool(sharded_tensors(record.objects)), layouts

            steps, metrics, split, sharded, layouts = zip(*ranks.each(capture), strict=True)
            if len(set(steps)) > 1:
                raise ValueError(f"step must be the same on every rank, got {list(steps)}")
            if len(set(split)) > 1:
                raise ValueError("metric is a sharded DTensor, so every rank must pass it")
            value = _as_float(metric.full_tensor()) if is_split else metrics[0]  # type: ignore[union-attr]
            self._leave_out_frozen(record, ranks)
            if any(sharded):
                # Here, because a thread can no longer import it once the script has ended.
                importlib.import_module("pyutils.checkpoint._sharded")
            # Before the copy, or the host would need room for every GPU's replica at once.
            alike = [n for n, x in layouts[0].items() if all(own.get(n) == x for own in layouts)]
            if alike:
                save.share_on_gpus(alike, ranks)

            label = Manifest(steps[0], value, ranks.size, {}, objects=list(self._objects))
            write = functools.partial(
                save.write, self._store, label, any(sharded), self._warn_unloadable
            )
            if self._background is None or self.interrupted:
                write(ranks)
            else:
                ranks.each(save.copy_to_host)
                needs_group = ranks.size > 1 or any(sharded)
                writers = self._background.on_gloo(ranks) if needs_group else ranks
                with handlers_postponed(even_ctrl_c=True):
                    self._background.start(functools.partial(write, writers))
            self._last_save = time.monotonic()

    def restore(self, step: int | Literal["best"] | None = None) -> int | None:
        """Load a checkpoint into every object, or raise and change nothing.

        Args:
            step: A step, or "best". By default the last one saved. A damaged checkpoint gives a
                warning and the next in line.

        Returns:
            The checkpoint's step, or None if no step is given and nothing was ever saved.
        """
        with self._call("restore") as ranks:
            store, random_state = self._store, get_random_state()
            which = ranks.each(lambda: _catalog.check_which(step))[0]

            def find() -> list[Entry]:
                found = _catalog.candidates(store.directory, which, store.given)
                if not found and store.run is not None:
                    raise FileNotFoundError(f"The checkpoints in {store.directory} are gone")
                return found

            restore = Restore(self._kinds)
            try:
                saved = _catalog.read_first_sound(
                    find, restore.read, ranks, store.note_verification
                )
                if saved is None:
                    return None
                restore.apply(saved)
            except BaseException:
                set_random_state(random_state)
                raise
            store.join(saved.manifest.run)
            self._abandoned, self._last_save = restore.abandoned, time.monotonic()
            return saved.manifest.step

    def due(self) -> bool:
        """Ask whether to save now. Every rank calls this, and gets the same answer.

        While gradients accumulate, it waits for the optimizer's step. It raises the error of a
        background save that has failed.

        Returns:
            Whether ``interval`` has passed since the last save, or a signal has come.
        """
        ranks, seconds = self._ranks("due"), time.monotonic() - self._last_save
        is_late = self._interval is not None and seconds >= self._interval
        has_failed = self._background is not None and self._background.has_failed
        own = is_late, bool(self._signals.received) or self.interrupted, has_failed
        late, signalled, failed = map(any, zip(*ranks.each(lambda: own), strict=True))
        if failed:
            self.wait()
        gradients = [optimizer.gradients for optimizer in self._of_kind(Optim)]
        steps = sum(pending.count_steps() for pending in gradients)
        # Not before a step has been seen, since a compiled one may never show.
        awaits_step, self._steps_at_last_due = 0 < steps == self._steps_at_last_due, steps

        def is_accumulating() -> bool:
            is_pending = awaits_step and any(pending.find() for pending in gradients)
            return is_pending or any(k.has_unreduced_gradients() for k in self._kinds.values())

        if not (late or signalled) or any(ranks.each(is_accumulating)):
            return False
        if signalled:
            self.interrupted = True
            self._signals.received.clear()
        return True

    def wait(self) -> None:
        """Finish any background save, and raise its error."""
        if self._background is not None:
            self._background.finish()

    def checkpoints(self) -> list[Checkpoint]:
        """List the directory. Any rank may ask.

        Returns:
            The ``step``, ``metric`` and ``path`` of each checkpoint, oldest first.
        """
        self.wait()
        found = _catalog.read_manifests(
            self._store.directory, DamagedCheckpointError, NewerFormatError
        )
        return [Checkpoint(e.step, m.metric if m else None, e.path) for e, m in found.items()][::-1]

    @property
    def worker_init_fn(self) -> Callable[[int], None]:
        """Lets loader workers outlive ``signals``. Those started inside ``with`` need none."""
        return self._signals.worker_init_fn()

    def __enter__(self) -> "Checkpointer":
        self._signals.install()
        return self

    def __exit__(self, kind: type[BaseException] | None = None, *_: object) -> None:
        try:
            try:
                self.wait()
            except (KeyboardInterrupt, SystemExit):
                self.wait()  # Only a second one leaves the save to the interpreter's exit.
                raise
        finally:
            self._signals.uninstall()
            if self._background is None or not self._background.is_busy:
                self._store.unlock()
                if self._background is not None:
                    self._background.close()
        if kind is None and not self.interrupted:
            self._signals.pass_on()

    def __getstate__(self) -> dict[str, Any]:
        """Return the arguments. Locks, threads and process groups stay in this process."""
        if self._group is not None:
            raise TypeError("a Checkpointer with a group cannot be pickled")
        options = {"interval": self._interval, "signals": self._signals.signals}
        return {
            "directory": self._store.directory,
            "options": {**self._store.given, **options},
            "_objects": self._objects,
            "_frozen": self._frozen,
            "_abandoned": self._abandoned,
            "_background": self._background is not None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "options" not in state:  # Version 0.1.0 pickled its attributes.
            store = vars(state["_store"])
            options = {"keep": store["_keep"], "best": "min" if store["_sign"] == 1 else "max"}
            state = {**state, "directory": store["directory"], "options": options, "_frozen": {}}
        # The objects may not be whole yet, and the ranks may not all be unpickling.
        Checkpointer.__init__(self, state["directory"], {}, **state["options"])
        del self._kinds
        self._objects, self._frozen = state["_objects"], state["_frozen"]
        self._abandoned = state.get("_abandoned", [])
        self._background = Background() if state["_background"] else None

    @functools.cached_property
    def _kinds(self) -> dict[str, Stateful]:
        return wrap(self._objects)

    def _of_kind(self, kind: type[Kind]) -> list[Kind]:
        return [item for item in self._kinds.values() if isinstance(item, kind)]

    def _ranks(self, call: str) -> Ranks:
        group = self._group
        if (size := get_world_size(group)) == 1:
            return Ranks(group=group)
        device = exchange_device(next(kind.parameters(), None) for kind in self._kinds.values())
        return Ranks(get_rank(group), size, group, f"Checkpointer.{call}", device)

    @contextmanager
    def _call(self, name: str) -> Iterator[Ranks]:
        """Lock the checkpointer, and put the trained weights in place of any applied average."""
        self.wait()
        with handlers_postponed(), self._mutex:
            if self._is_in_call:
                raise RuntimeError(f"Checkpointer.{name} was called inside a save or a restore")
            try:
                self._is_in_call = True
                self.wait()  # A signal's handler may have saved just now.
                with trained_weights(self._objects.values()):
                    yield self._ranks(name)
            finally:
                self._is_in_call = False

    def _capture(self, record: Record) -> None:
        for name, kind in self._kinds.items():
            if kind.has_unreduced_gradients():
                raise RuntimeError(
                    f"{name!r} has sharded gradients that are not reduced yet, which a checkpoint "
                    "would lose. Save after the optimizer's step, or when due() says so."
                )
            record.objects[name] = kind.state()
        # Generators come last, because a loader that has not started draws a seed for its state.
        for kind in self._kinds.values():
            kind.annotate(record)
        record.random = get_random_state()
        if self._abandoned:
            present = {entry.path.name for entry in list_directory(self._store.directory).finished}
            self._abandoned = record.abandoned = sorted(present.intersection(self._abandoned))

    def _leave_out_frozen(self, record: Record, ranks: Ranks) -> None:
        if self._frozen and not self._has_checked_frozen:
            # Every rank's findings, since all must gather the same sharded parameters.
            found = ranks.each(lambda: self._digests_left_out_before(ranks.rank))
            if None not in found:
                allowed = {digest for own in found for digest in own or ()}
                for name, digests in self._frozen.items():
                    self._frozen[name] = {k: v for k, v in digests.items() if v in allowed}
            self._has_checked_frozen = True
        for model in self._of_kind(Model):
            if model.name in self._frozen:
                model.leave_out_frozen(record, self._frozen[model.name])

    def _digests_left_out_before(self, rank: int) -> set[str] | None:
        """Return what the newest checkpoint left out, or None if there is no checkpoint.

        Any other frozen parameter may have been trained, and pruning would delete its only copy.
        """
        entries = list_directory(self._store.directory).finished
        for entry in entries:
            with suppress(DamagedCheckpointError, FileNotFoundError, pickle.UnpicklingError):
                has_file = rank < Manifest.read(entry.path).world_size
                left_out = Record.read(entry.path, rank if has_file else 0).frozen
                return {digest for digests in left_out.values() for digest in digests.values()}
        return set() if entries else None

    def _warn_unloadable(self, reason: str) -> None:
        if reason != self._last_refusal:
            kept = "The last checkpoint that loads safely is not pruned."
            warn(f"The new checkpoint holds {reason} {kept}")
            self._last_refusal = reason


def _as_float(metric: Any) -> float | None:
    """Return the metric as a float, or None if it cannot be the best."""
    if metric is None:
        return None
    if isinstance(metric, torch.Tensor) and metric.numel() == 1:
        metric = metric.item()
    try:
        return None if math.isnan(metric) else float(metric)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"metric must be a single number or None, got {metric!r}") from None
