"""Checkpoints that survive a crash or a preemption, and resume a run exactly."""

import dataclasses
import functools
import importlib
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import nn

from pyutils._core.applied import trained_weights
from pyutils._core.checks import check_choice, check_int, check_number
from pyutils._core.paths import StrPath, as_path
from pyutils._core.ranks import Group, exchange_device, get_rank, get_world_size
from pyutils._core.warnings import warn
from pyutils.checkpoint import _frozen, _objects
from pyutils.checkpoint._background import Background
from pyutils.checkpoint._catalog import Checkpoint, candidates, list_checkpoints, list_directory
from pyutils.checkpoint._pruning import Policy
from pyutils.checkpoint._ranks import Ranks, sharded_tensors
from pyutils.checkpoint._reading import check_which, read_first_sound
from pyutils.checkpoint._restoring import Restoration, random_state_undone_on_error
from pyutils.checkpoint._signals import SignalFlag, handlers_postponed
from pyutils.checkpoint._store import Store
from pyutils.checkpoint._tree import snapshot, tied_names
from pyutils.checkpoint._writing import leave_out_shared, write_checkpoint


class Checkpointer:
    """Saves ``objects`` and the random state into ``directory``, and brings them back.

    After a kill or an error at any moment, `restore` gives the last finished checkpoint, whole.
    In a process group every rank makes each call, and all see the same directory.

    Args:
        directory: Where the checkpoints go. Only one process may save there at a time.
        objects: By name, anything with ``state_dict`` and ``load_state_dict``. A plain dict is
            restored in place, and None is skipped.
        keep: How many of the newest checkpoints to keep beside the best. None keeps all.
        best: Whether the best metric is the lowest or the highest.
        background: Let `save` return once it has copied the state to host memory.
        keep_every: Steps that are multiples of this are never pruned.
        frozen: False leaves out parameters that need no gradient and have not changed since now,
            unless the directory's newest checkpoint stores them.
        interval: The seconds between saves, for `due`.
        signals: The signals that make a save `due`. They are handled inside ``with`` only.
        group: The ranks that save together. By default all of them.

    Attributes:
        interrupted: Set by `due` on every rank, once one of them has had a signal.
    """

    def __init__(
        self,
        directory: StrPath,
        objects: Mapping[str, Any],
        *,
        keep: int | None = 3,
        best: Literal["min", "max"] = "min",
        background: bool = False,
        keep_every: int | None = None,
        frozen: bool = True,
        interval: float | None = None,
        signals: Iterable[int] = (),
        group: Group = None,
    ) -> None:
        self._objects = _objects.check_objects(objects)
        check_choice("best", best, ("min", "max"))
        check_choice("frozen", frozen, (True, False))
        keep = None if keep is None else check_int("keep", keep, 1)
        keep_every = None if keep_every is None else check_int("keep_every", keep_every, 1)
        self._interval = None if interval is None else check_number("interval", interval, 0)
        self._signals = SignalFlag(signals)
        if get_rank(group) < 0:
            raise ValueError(f"rank {get_rank()} is not in the Checkpointer's group")
        self._group = group
        path = as_path(directory, "directory").absolute()
        self._store = Store(path, Policy(keep, keep_every, best))

        self.interrupted = False
        self._last_save = time.monotonic()
        self._turn = threading.RLock()
        self._is_in_call = False
        self._last_refusal: str | None = None
        self._abandoned: list[str] = []
        self._has_checked_frozen = False
        models = {} if frozen else _objects.of_type(self._objects, nn.Module)
        self._frozen = {n: _frozen.frozen_digests(m, m.state_dict()) for n, m in models.items()}
        self._background = Background() if background else None
        if self._background is not None:
            self._background.group_beside(group)  # If it cannot be made, say so before training.

    def save(self, step: int, metric: float | torch.Tensor | None = None) -> None:
        """Write a checkpoint, then prune old ones. Rank 0's ``metric`` decides which is best.

        This first waits for any background save, and raises that one's error instead of saving.
        """
        with self._call("save") as ranks:
            contents: dict[str, Any] = {}

            def copy_to_host() -> None:
                contents["objects"] = snapshot(contents["objects"], pinned=True)

            def capture() -> tuple[int, float | None, bool, bool]:
                label = check_int("step", step, 0), _metric(metric)
                contents.update(_objects.capture(self._objects))
                self._record_abandoned(contents)
                is_sharded = bool(sharded_tensors(contents["objects"]))
                return *label, is_sharded, ranks.size > 1 and _objects.on_accelerator(self._objects)

            steps, metrics, sharded, accelerated = zip(*ranks.each(capture), strict=True)
            if len(set(steps)) > 1:
                raise ValueError(f"step must be the same on every rank, got {list(steps)}")
            self._leave_out_frozen(contents, ranks)
            if any(sharded):
                # Here, because a thread can no longer import it once the script has ended.
                importlib.import_module("pyutils.checkpoint._sharded")
                if ranks.rank == 0:  # Shard files do not show which weights are tied.
                    models = _objects.of_type(self._objects, nn.Module)
                    contents["ties"] = {n: tied_names(contents["objects"][n]) for n in models}
            if ranks.rank == 0:
                contents["best"] = self._store.policy.best
            if any(accelerated):
                # Before the copy, or the host would need room for every GPU's replica at once.
                # On the CPU, hashing takes longer than copying, and is left to the writer.
                leave_out_shared(contents, ranks)

            write = functools.partial(
                write_checkpoint,
                self._store,
                contents=contents,
                step=steps[0],
                metric=metrics[0],
                any_sharded=any(sharded),
                report_refusal=self._warn_of_refusal,
            )
            if self._background is None or self.interrupted:
                write(ranks)
            else:
                ranks.each(copy_to_host)
                group = self._background.group_beside(self._group)
                beside = dataclasses.replace(ranks, group=group, device=None)
                with handlers_postponed(even_ctrl_c=True):
                    self._background.start(functools.partial(write, beside))
            self._last_save = time.monotonic()

    def wait(self) -> None:
        """Finish any background save, and raise its error."""
        if self._background is not None:
            self._background.finish()

    def due(self) -> bool:
        """Return whether ``interval`` has passed since the last save, or a signal has come.

        Every rank calls this, and gets the same answer.
        """
        seconds = time.monotonic() - self._last_save
        is_late = self._interval is not None and seconds >= self._interval
        own = is_late, self._signals.take() or self.interrupted
        late, signalled = zip(*self._ranks("due").each(lambda: own), strict=True)
        self.interrupted = any(signalled)
        return self.interrupted or any(late)

    @property
    def worker_init_fn(self) -> Callable[[int], None]:
        """For a ``DataLoader``: its workers outlive ``signals``, unless their parent sent them."""
        return self._signals.worker_init_fn()

    def checkpoints(self) -> list[Checkpoint]:
        """Return the step, metric and path of each checkpoint, oldest first. Any rank may ask."""
        self.wait()
        return list_checkpoints(self._store.directory)

    def restore(self, step: int | Literal["best"] | None = None) -> int | None:
        """Load the newest whole checkpoint, the best, or a given step's, and return its step.

        With no argument and no checkpoint, return None. A damaged checkpoint gives a warning and
        the next in line. If this raises, the objects and the random state are as they were.
        """
        with self._call("restore") as ranks, random_state_undone_on_error():
            directory, policy = self._store.directory, self._store.policy
            which = ranks.each(lambda: check_which(step))[0]
            restoration = Restoration(self._objects, ranks)
            find = functools.partial(candidates, directory, which, policy.best)
            note = policy.note_verification if ranks.rank == 0 else None
            found = read_first_sound(directory, ranks, find, restoration.read, note)
            if found is not None:
                restoration.apply()
                self._abandoned = restoration.abandoned
                self._last_save = time.monotonic()
            return found

    def __enter__(self) -> "Checkpointer":
        self._signals.install()
        return self

    def __exit__(self, *_: object) -> None:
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

    def __getstate__(self) -> dict[str, Any]:
        """Return the arguments. Locks, threads and process groups stay in this process."""
        if self._group is not None:
            raise TypeError("a Checkpointer with a group cannot be pickled")
        policy = self._store.policy
        return {
            "directory": self._store.directory,
            "options": {
                "keep": policy.keep,
                "keep_every": policy.keep_every,
                "best": policy.best,
                "interval": self._interval,
                "signals": self._signals.signals,
            },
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
        self._objects, self._frozen = state["_objects"], state["_frozen"]
        self._abandoned = state.get("_abandoned", [])
        self._background = Background() if state["_background"] else None

    def _ranks(self, call: str) -> Ranks:
        group = self._group
        if (size := get_world_size(group)) == 1:
            return Ranks(group=group)
        device = exchange_device(_objects.first_parameters(self._objects))
        return Ranks(get_rank(group), size, group, f"Checkpointer.{call}", device)

    @contextmanager
    def _call(self, name: str) -> Iterator[Ranks]:
        """Have the objects and the directory to one call, with the trained weights in place."""
        self.wait()
        with handlers_postponed(), self._turn:
            if self._is_in_call:
                raise RuntimeError(f"Checkpointer.{name} was called inside a save or a restore")
            try:
                self._is_in_call = True
                self.wait()  # A signal's handler may have saved just now.
                with trained_weights(self._objects.values()):
                    yield self._ranks(name)
            finally:
                self._is_in_call = False

    def _record_abandoned(self, contents: dict[str, Any]) -> None:
        if self._abandoned:
            present = {entry.name for entry in list_directory(self._store.directory).finished}
            self._abandoned = contents["abandoned"] = sorted(present.intersection(self._abandoned))

    def _leave_out_frozen(self, contents: dict[str, Any], ranks: Ranks) -> None:
        if self._frozen and not self._has_checked_frozen:
            arguments = self._store.directory, ranks.rank, self._frozen
            # Every rank's findings, since all must gather the same sharded parameters.
            for found in ranks.each(lambda: _frozen.maybe_trained(*arguments)):
                for name, own in self._frozen.items():
                    self._frozen[name] = _frozen.without(own, own.keys() & found.get(name, ()))
            self._has_checked_frozen = True
        states = contents["objects"]
        for name, at_first in self._frozen.items():
            now = _frozen.frozen_digests(self._objects[name], states[name], among=at_first)
            if same := {key: digest for key, digest in now.items() if digest == at_first[key]}:
                states[name] = _frozen.without(states[name], same)
                contents.setdefault("frozen", {})[name] = same

    def _warn_of_refusal(self, reason: str) -> None:
        if reason != self._last_refusal:
            kept = "The last checkpoint that loads safely is not pruned."
            warn(f"The new checkpoint holds {reason} {kept}")
            self._last_refusal = reason


def _metric(value: Any) -> float | None:
    """Return the metric as a float, or None if it cannot be the best."""
    if value is None:
        return None
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    try:
        return None if math.isnan(value) else float(value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"metric must be a single number or None, got {value!r}") from None
