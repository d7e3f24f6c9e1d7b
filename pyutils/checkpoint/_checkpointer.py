"""Checkpoints that survive a crash, and resume a run exactly."""

import importlib
import math
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.data import DataLoader

from pyutils._core.atomic import StrPath, as_path
from pyutils._core.checks import check_choice, check_int
from pyutils._core.random_state import get_random_state, set_random_state
from pyutils._core.ranks import (
    gather_objects,
    gather_results,
    get_rank,
    get_world_size,
    is_enabled,
    is_main_process,
)
from pyutils._core.wrappers import unwrap
from pyutils.checkpoint._data_loaders import generator_state, resume_loader
from pyutils.checkpoint._loading import load_optimizer, load_state
from pyutils.checkpoint._manifest import Checksums, Manifest
from pyutils.checkpoint._ranks import (
    Fingerprints,
    fingerprint,
    rank_file,
    read_rank_file,
    sharded_tensors,
    write_rank_file,
)
from pyutils.checkpoint._serialization import DamagedCheckpointError, warn_if_refused
from pyutils.checkpoint._store import Store
from pyutils.checkpoint._tree import snapshot


class Checkpointer:
    """Saves ``objects`` and the random state into ``directory``, and brings them back.

    After a kill or an error at any moment, `restore` gives the last finished checkpoint, whole.
    In a process group every rank makes each call, and all see the same directory.

    Args:
        directory: Where the checkpoints go. Only one run may write there at a time.
        objects: Anything with ``state_dict`` and ``load_state_dict``, by name.
        keep: How many of the newest checkpoints to keep beside the best. None keeps all.
        best: Whether the best metric is the lowest or the highest.
        background: Let `save` return once it has copied the state to host memory.
    """

    def __init__(
        self,
        directory: StrPath,
        objects: Mapping[str, Any],
        *,
        keep: int | None = 3,
        best: Literal["min", "max"] = "min",
        background: bool = False,
    ) -> None:
        if not isinstance(objects, Mapping):
            raise TypeError(f"objects must map names to objects, got a {type(objects).__name__}")
        for name, item in objects.items():
            if not isinstance(name, str):
                raise TypeError(f"the names in objects must be strings, got {name!r}")
            if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
                hint = (
                    "; use torchdata's StatefulDataLoader" if isinstance(item, DataLoader) else ""
                )
                raise TypeError(
                    f"objects[{name!r}] needs state_dict and load_state_dict, "
                    f"which a {type(item).__name__} lacks{hint}"
                )
        check_choice("best", best, ("min", "max"))
        keep = None if keep is None else check_int("keep", keep, 1)
        self._store = Store(as_path(directory, "directory").absolute(), keep, best)
        self._objects = {
            name: unwrap(item) if isinstance(item, nn.Module) else item
            for name, item in objects.items()
        }
        self._loaders = {n: item for n, item in objects.items() if isinstance(item, DataLoader)}
        self._background = _Background() if background else None
        self._group: Any = None  # a process group, once a background save needs one
        self._damaged: set[str] = set()
        self._has_saved = False

    def save(self, step: int, metric: float | torch.Tensor | None = None) -> None:
        """Write a checkpoint, then prune old ones. Rank 0's ``metric`` decides which is best.

        This first waits for any background save, and raises that one's error instead of saving.
        """
        self.wait()
        contents: dict[str, Any] = {}

        def capture() -> tuple[int, float | None, bool]:
            label = check_int("step", step, 0), _metric(metric)
            states = {name: item.state_dict() for name, item in self._objects.items()}
            contents["objects"] = snapshot(states) if self._background else states
            # Last, because a loader that has not started draws a seed in its `state_dict`.
            contents["generators"] = {n: generator_state(x) for n, x in self._loaders.items()}
            contents["random"] = get_random_state()
            return *label, bool(sharded_tensors(states))

        steps, metrics, sharded = zip(*gather_results(capture), strict=True)
        if len(set(steps)) > 1:
            raise ValueError(f"step must be the same on every rank, got {list(steps)}")
        if any(sharded):
            # Here, because a background thread can no longer import it once the script has ended.
            importlib.import_module("pyutils.checkpoint._sharded")

        def write() -> None:
            self._write(steps[0], metrics[0], contents, any(sharded))

        if self._background is None:
            write()
            return
        if self._group is None and is_enabled():
            # Training goes on using the default group, and collectives must keep their order.
            self._group = torch.distributed.new_group(backend="gloo")
        self._background.start(write)

    def wait(self) -> None:
        """Finish any background save, and raise its error."""
        if self._background is not None:
            self._background.finish()

    def restore(self, step: int | Literal["best"] | None = None) -> int | None:
        """Load the newest whole checkpoint, the best, or a given step's, and return its step.

        With no argument and no checkpoint, return None. A damaged checkpoint gives a warning and
        the next in line. If this raises, the objects are as they were.
        """
        self.wait()

        def find() -> list[str]:
            if isinstance(step, str) and step != "best":
                raise ValueError(f"step must be an integer, 'best' or None, got {step!r}")
            which = step if step is None or step == "best" else check_int("step", step, 0)
            return self._store.candidates(which) if is_main_process() else []

        problems = []
        for name in gather_results(find)[0]:
            directory = self._store.directory / name
            try:
                manifest = _verify(directory)
            except DamagedCheckpointError as error:
                problems.append(str(error))
                self._damaged.add(name)
                continue
            for problem in problems:
                message = f"Passing over a damaged checkpoint for step {manifest.step}: {problem}"
                warnings.warn(message, stacklevel=2)
            self._load(directory, manifest.world_size)
            return manifest.step
        if problems:
            raise DamagedCheckpointError(
                f"Every checkpoint that could be restored from {self._store.directory} is damaged. "
                "To start afresh, move them away.\n" + "\n".join(problems)
            )
        return None

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()

    def _write(
        self, step: int, metric: float | None, contents: dict[str, Any], any_sharded: bool
    ) -> None:
        # Each exchange is a barrier, and raises any rank's error on all of them.
        rank, world_size, group = get_rank(), get_world_size(), self._group
        own: Fingerprints = {}

        def begin() -> tuple[str, Fingerprints]:
            if world_size > 1:
                own.update(fingerprint(contents["objects"]))
            return (self._store.begin(step), own) if rank == 0 else ("", {})

        name, first = gather_results(begin, group)[0]
        directory = self._store.directory / name
        shards: dict[str, Any] = {}

        def write_own_file() -> Checksums:
            if not directory.is_dir():
                raise FileNotFoundError(
                    f"rank {rank} cannot see {directory}: all ranks must share one file system"
                )
            shared = [path for path in own if rank > 0 and own[path] == first.get(path)]
            keys = {}
            if any_sharded:
                from pyutils.checkpoint._sharded import storage_keys

                tensors = sharded_tensors(contents["objects"])
                keys = storage_keys(tensors)
                shards.update((key, tensors[path]) for key, path in keys.items())
            checksums = write_rank_file(rank_file(directory, rank), contents, shared, keys)
            if not self._has_saved:
                warn_if_refused(rank_file(directory, rank), stacklevel=1)
            return checksums

        try:
            written = gather_results(write_own_file, group)
            if any_sharded:
                from pyutils.checkpoint._sharded import write_shards

                written += gather_objects(write_shards(shards, directory, group), group)
            files = {file: entry for checksums in written for file, entry in checksums.items()}
            manifest = Manifest(step, metric, world_size, files)
            gather_results(lambda: self._commit(name, manifest) if rank == 0 else None, group)
        except BaseException:
            if rank == 0:
                self._store.discard(name)
            raise
        self._has_saved = True

    def _commit(self, name: str, manifest: Manifest) -> None:
        self._store.commit(name, manifest)
        try:
            self._store.prune(self._damaged)
        except OSError as error:
            message = f"Step {manifest.step} is saved, but an old checkpoint remains: {error}"
            warnings.warn(message, stacklevel=1)

    def _load(self, directory: Path, saved_world_size: int) -> None:
        rank, world_size = get_rank(), get_world_size()
        if world_size != saved_world_size:
            warnings.warn(
                f"{directory} was saved by {saved_world_size} ranks and is restored on "
                f"{world_size}, so the run will not repeat exactly: loaders start their epoch "
                "again, and new ranks keep their own random state",
                stacklevel=3,
            )
        # Asking a loader for its state would start its workers, so loaders are not rolled back.
        others = {name: item for name, item in self._objects.items() if name not in self._loaders}
        saved: dict[str, Any] = {}
        before: dict[str, Any] = {}

        def read() -> None:
            live = {}
            for name, item in others.items():
                # An object that has no state to give yet, or none to copy, can still take one.
                with suppress(Exception):
                    live[name] = item.state_dict()
                    before[name] = snapshot(live[name])
            source = rank if rank < saved_world_size else 0
            saved.update(read_rank_file(directory, source, self._objects, live))

        touched = []

        def apply() -> None:
            for name, item in others.items():
                touched.append(name)
                _load_object(item, saved["objects"][name], f"{name!r} from {directory}")

        gather_results(read)
        try:
            gather_results(apply)
        except Exception:
            for name in touched:
                with suppress(Exception):  # The first error is the one to report.
                    _load_object(others[name], before[name], name)
            raise
        if world_size == saved_world_size:
            for name, loader in self._loaders.items():
                resume_loader(loader, saved["objects"][name], saved["generators"].get(name))
        if rank < saved_world_size:
            set_random_state(saved["random"])


class _Background:
    """Runs one job at a time on a thread that the interpreter waits for before it exits."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._errors: list[BaseException] = []
        weakref.finalize(self, _warn_of_unseen, self._errors)

    def start(self, job: Callable[[], None]) -> None:
        def run() -> None:
            try:
                job()
            except BaseException as error:
                self._errors.append(error)

        thread = threading.Thread(target=run, name="Checkpointer", daemon=False)
        thread.start()
        self._thread = thread

    def finish(self) -> None:
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        if self._errors:
            raise self._errors.pop()


def _warn_of_unseen(errors: list[BaseException]) -> None:
    for error in errors:
        warnings.warn(f"A background save failed and nobody waited for it: {error}", stacklevel=1)


def _verify(directory: Path) -> Manifest:
    def verify_share() -> Manifest:
        manifest = Manifest.read(directory)
        manifest.verify(directory, get_rank(), get_world_size())
        return manifest

    return gather_results(verify_share)[0]


def _load_object(item: Any, state: Any, source: str) -> None:
    try:
        if isinstance(item, torch.optim.Optimizer):
            load_optimizer(item, state)
        elif isinstance(item, nn.Module):
            load_state(item, state, strict=True, source=source)
        else:
            item.load_state_dict(state)
    except Exception as error:
        raise RuntimeError(f"Cannot restore {source}: {type(error).__name__}: {error}") from error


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
