"""Loading a checkpoint into every object, or into none."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from torch.utils.data import DataLoader

from pyutils._core import optimizers as _optimizers
from pyutils._core.random_state import get_random_state, set_random_state
from pyutils._core.warnings import warn
from pyutils._core.wrappers import match_names
from pyutils.checkpoint import _data_loaders, _frozen
from pyutils.checkpoint._catalog import saved_after
from pyutils.checkpoint._manifest import Manifest
from pyutils.checkpoint._objects import live_states, load_object, of_type
from pyutils.checkpoint._ranks import Ranks, read_states
from pyutils.checkpoint._signals import handlers_postponed
from pyutils.checkpoint._tree import snapshot

Undo = list[Callable[[], None]]


class Restoration:
    """One call of `Checkpointer.restore`. Only `apply` changes the objects."""

    def __init__(self, objects: Mapping[str, Any], ranks: Ranks) -> None:
        self._objects, self._ranks = dict(objects), ranks
        self._frozen: dict[str, dict[str, Any]] = {}  # The live values of what was left out.
        self.abandoned: list[str] = []  # On rank 0, the checkpoints that do not lead to this one.

    @functools.cached_property
    def _live(self) -> dict[str, Any]:
        return live_states(self._objects)

    def read(self, path: Path, manifest: Manifest) -> int:
        """Read a verified checkpoint, and return its step."""
        self._path, self._saved_size = path, manifest.world_size

        def read_own() -> None:
            size = manifest.world_size
            self._saved = read_states(path, size, self._ranks, self._objects, self._live)
            if self._ranks.rank == 0:
                self.abandoned = [*self._saved.get("abandoned", ()), *saved_after(path)]

        self._ranks.each(read_own)
        return manifest.step

    def apply(self) -> None:
        differing = {}
        for name, left_out in self._saved.get("frozen", {}).items():
            if name in self._objects:
                live = self._live.get(name, {})
                self._frozen[name], differing[name] = _frozen.compare(live, left_out)
        for note in self._ways_to_differ():
            warn(note)

        undo: Undo = []

        def load_all() -> None:
            for name, names in differing.items():
                if names:
                    raise _frozen.mismatch_error(name, names, self._path)
            loaders = of_type(self._objects, DataLoader)
            order = [name for name in self._objects if name not in loaders]
            order += loaders if self._ranks.size == self._saved_size else ()
            # All copies come first, because one object can be part of another.
            ways_back = {name: self._way_back(name) for name in order}
            for name in order:
                undo.extend(ways_back[name])
                self._load(name)
            if self._ranks.rank < self._saved_size:
                set_random_state(self._saved["random"])

        try:
            self._ranks.each(load_all)
        except BaseException:
            with handlers_postponed(even_ctrl_c=True):
                for step in undo:
                    # The first error is the one to report, and the other objects must go back.
                    with suppress(BaseException):
                        step()
            raise

    def _ways_to_differ(self) -> list[str]:
        if self._ranks.size != self._saved_size:
            return [
                f"{self._path} was saved by {self._saved_size} ranks and is restored on "
                f"{self._ranks.size}, so the run will not repeat exactly: loaders start their "
                "epoch again, and new ranks keep their own random state"
            ]
        return [
            f"The run may not repeat exactly with the loader {name!r}: {reason}"
            for name, loader in of_type(self._objects, DataLoader).items()
            if (reason := _data_loaders.why_inexact(loader))
        ]

    def _load(self, name: str) -> None:
        item, state = self._objects[name], self._saved["objects"][name]
        source = f"{name!r} from {self._path}"
        try:
            if isinstance(item, DataLoader):
                _data_loaders.resume_loader(item, state, self._saved["generators"].get(name))
            else:
                shapes = self._saved.get("shapes", {}).get(name)
                load_object(item, _with_values(state, self._frozen.get(name)), source, shapes)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            raise RuntimeError(f"Cannot restore {source}: {reason}") from error

    def _way_back(self, name: str) -> Undo:
        item = self._objects[name]
        load_method = getattr(type(item), "load_state_dict", None)
        if load_method is Optimizer.load_state_dict or _optimizers.is_zero(item):
            return [_optimizers.undo_by_reference(item)]
        steps = [_data_loaders.undo_attributes(item)] if isinstance(item, DataLoader) else []
        with suppress(Exception):  # It has no state to give, or none that can be copied.
            live, kept = self._live[name], {}
            if frozen := self._frozen.get(name):
                kept = {key: live[key] for key in match_names(live, frozen).values()}
                live = _frozen.without(live, kept)
            steps.append(
                functools.partial(load_object, item, _with_values(snapshot(live), kept), name, None)
            )
        return steps


@contextmanager
def random_state_undone_on_error() -> Iterator[None]:
    before = get_random_state()
    try:
        yield
    except BaseException:
        set_random_state(before)
        raise


def _with_values(state: Any, values: Mapping[str, Any] | None) -> Any:
    if values:
        state = copy.copy(state)
        state.update(values)
    return state
