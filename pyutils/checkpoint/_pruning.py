"""Which checkpoints a save may delete."""

import functools
import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pyutils._core.serialization import DamagedCheckpointError, why_refused
from pyutils.checkpoint._catalog import Best, Entry, best_first
from pyutils.checkpoint._manifest import Manifest, NewerFormatError

# An empty file in a checkpoint that failed verification, so that later runs keep it too.
_DAMAGED = "damaged"


@dataclass
class Policy:
    """The rule for deleting. What it cannot vouch for it keeps, and does not count."""

    keep: int | None
    keep_every: int | None
    best: Best
    _suspect: set[Path] = field(default_factory=set)
    _metrics: dict[Entry, float | None] = field(default_factory=dict)
    _loads_safely: dict[Entry, bool] = field(default_factory=dict)

    def note_verification(self, path: Path, error: Exception | None) -> None:
        """Remember how checking a checkpoint ended. A read error says nothing to later runs."""
        if error is None:
            self._suspect.discard(path)
        else:
            self._suspect.add(path)
        with suppress(OSError):  # A reader may have no right to write.
            if isinstance(error, DamagedCheckpointError):
                (path / _DAMAGED).touch()
            elif error is None and (path / _DAMAGED).exists():
                (path / _DAMAGED).unlink()

    def note_save(self, entry: Entry, metric: float | None, loads_safely: bool) -> None:
        self._metrics[entry], self._loads_safely[entry] = metric, loads_safely

    def unwanted(self, directory: Path, entries: list[Entry]) -> list[Entry]:
        """Choose from ``entries``, which are newest first. Reads as few manifests as it can."""
        sound = functools.cache(lambda entry: self._manifest_if_sound(directory / entry.name))
        saves_of_step = Counter(entry.step for entry in entries)
        kept_steps: set[int] = set()
        unwanted = []
        for entry in entries:
            is_counted = self.keep is not None and len(kept_steps) < self.keep
            is_milestone = self.keep is None or (
                self.keep_every is not None and entry.step % self.keep_every == 0
            )
            if is_milestone and not is_counted and saves_of_step[entry.step] == 1:
                continue
            if not sound(entry):
                continue
            if (is_counted or is_milestone) and entry.step not in kept_steps:
                kept_steps.add(entry.step)
            else:
                unwanted.append(entry)
        if not unwanted:
            return []

        for entry in entries:
            if entry not in self._metrics and (manifest := sound(entry)):
                self._metrics[entry] = manifest.metric
        ranked = best_first({entry: self._metrics.get(entry) for entry in entries}, self.best)
        spared = [next(filter(sound, ranked), None)]
        for entry in entries:
            if (manifest := sound(entry)) and (verdict := self._loads(directory, entry, manifest)):
                spared.append(entry)
                break
            if manifest and verdict is None:
                spared.append(entry)
        return [entry for entry in unwanted if entry not in spared]

    def forget(self, entry: Entry) -> None:
        self._metrics.pop(entry, None)
        self._loads_safely.pop(entry, None)

    def _manifest_if_sound(self, path: Path) -> Manifest | None:
        with suppress(DamagedCheckpointError, NewerFormatError, OSError):
            if not (path in self._suspect or path.is_symlink() or _DAMAGED in os.listdir(path)):
                return Manifest.read(path)
        return None

    def _loads(self, directory: Path, entry: Entry, manifest: Manifest) -> bool | None:
        """Return whether safe loading takes a checkpoint, or None if that cannot be read."""
        if entry not in self._loads_safely:
            try:
                files = (directory / entry.name / name for name in manifest.files)
                self._loads_safely[entry] = not any(map(why_file_is_refused, files))
            except (OSError, RuntimeError, ValueError):
                return None
        return self._loads_safely[entry]


def why_file_is_refused(path: Path) -> str | None:
    """Return why `restore` would refuse one of a checkpoint's files, or None if it would not."""
    if path.name == ".metadata":
        from pyutils.checkpoint._sharded import why_metadata_is_refused

        return why_metadata_is_refused(path)
    return why_refused(path) if path.suffix == ".pt" else None
