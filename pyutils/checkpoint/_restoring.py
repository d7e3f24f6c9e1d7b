"""One restore, which changes every object or none."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from pyutils._core.nested import KeyPath
from pyutils._core.random_state import set_random_state
from pyutils._core.serialization import DamagedCheckpointError
from pyutils._core.sharding import is_dtensor
from pyutils._core.warnings import warn
from pyutils.checkpoint._catalog import Entry, list_directory
from pyutils.checkpoint._format import Reader
from pyutils.checkpoint._objects import Loader, Model, Stateful, Undo
from pyutils.checkpoint._signals import handlers_postponed


class Restore:
    """Loads one checkpoint into ``kinds``. Only `apply` changes the objects."""

    def __init__(self, kinds: Mapping[str, Stateful]) -> None:
        self._kinds = sorted(kinds.values(), key=lambda kind: isinstance(kind, Loader))
        self.abandoned: list[str] = []  # On rank 0, the checkpoints that do not lead to this one.

    @functools.cached_property
    def _live(self) -> dict[str, Any]:
        return {kind.name: kind.live_state() for kind in self._kinds}

    def read(self, entry: Entry, saved: Reader) -> Reader:
        """Read what this rank needs, with each tensor sharded as the objects now have it."""

        def read_own() -> None:
            record, like = saved.own, dict[KeyPath, torch.Tensor]()
            record.require(self._live, saved.path)
            record.objects = {name: record.objects[name] for name in self._live}
            for kind in self._kinds:
                with _blaming(kind, saved, OSError, DamagedCheckpointError):
                    like |= kind.prepare(saved, self._live[kind.name])
            if record.sharded or any(map(is_dtensor, like.values())):
                from pyutils.checkpoint._sharded import read_sharded

                record.objects = read_sharded(record.objects, record.sharded, saved.path, like)
            if saved.ranks.rank == 0:
                later = (e for e in list_directory(entry.path.parent).finished if e > entry)
                self.abandoned = [*record.abandoned, *(e.path.name for e in later)]

        saved.ranks.each(read_own)
        return saved

    def apply(self, saved: Reader) -> None:
        models = [kind for kind in self._kinds if isinstance(kind, Model)]
        changed = [model.changed_frozen(saved, self._live[model.name]) for model in models]
        undos: list[tuple[str, Undo]] = []

        def load_all() -> None:
            for model, names in zip(models, changed, strict=True):
                with _blaming(model, saved):
                    model.check_frozen(names)
            # All copies come first, because one object can be part of another.
            backups = [kind.backup(saved, self._live[kind.name]) for kind in self._kinds]
            for kind, undo in zip(self._kinds, backups, strict=True):
                undos.append((kind.name, undo))
                with _blaming(kind, saved):
                    kind.load(saved, self._live[kind.name])
            if not saved.is_new_rank:
                set_random_state(saved.own.random)
            if saved.is_resized:
                warn(
                    f"{saved.path} was saved by {saved.manifest.world_size} ranks and is restored "
                    f"on {saved.ranks.size}, so the run will not repeat exactly"
                )

        try:
            saved.ranks.each(load_all)
        except BaseException as error:
            failures = []
            with handlers_postponed(even_ctrl_c=True):
                for name, undo in undos:
                    try:
                        undo()
                    except BaseException as failure:  # The other objects must still go back.
                        failures.append(f"{name!r} could not be put back ({failure!r})")
            if failures and isinstance(error, Exception):
                raise RuntimeError(f"{error}\nAfter that, {'; '.join(failures)}") from error
            raise


@contextmanager
def _blaming(kind: Stateful, saved: Reader, *unchanged: type[Exception]) -> Iterator[None]:
    try:
        yield
    except unchanged:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        raise RuntimeError(f"Cannot restore {kind.name!r} from {saved.path}: {reason}") from error
