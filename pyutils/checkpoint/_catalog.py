"""Which checkpoints a directory holds. See docs/checkpoint-format.md for the names."""

import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

from pyutils._core.serialization import DamagedCheckpointError
from pyutils.checkpoint._manifest import Manifest, NewerFormatError, has_manifest

Best = Literal["min", "max"]

# Where nothing can be renamed, a file with this suffix stands beside a checkpoint in the making.
UNFINISHED = ".unfinished"

_OUR_NAME = re.compile(r"save-([0-9]+)-step-([0-9]+)(\.partial|\.removed|\.unfinished)?")


class Checkpoint(NamedTuple):
    """A finished checkpoint. ``metric`` is None if it has none, or its manifest cannot be used."""

    step: int
    metric: float | None
    path: Path


class Entry(NamedTuple):
    # Age goes by `serial`, because steps go back when a run resumes from an earlier checkpoint.
    serial: int
    step: int
    name: str


class Listing(NamedTuple):
    finished: list[Entry]  # Newest first.
    leftovers: list[Entry]


def list_directory(directory: Path) -> Listing:
    try:
        names = set(os.listdir(directory))
    except FileNotFoundError:
        names = set()
    listing = Listing([], [])
    for match in filter(None, map(_OUR_NAME.fullmatch, names)):
        name, serial, step, suffix = match.group(0, 1, 2, 3)
        is_leftover = suffix or (name + UNFINISHED in names and _is_unfinished(directory / name))
        entries = listing.leftovers if is_leftover else listing.finished
        entries.append(Entry(int(serial), int(step), name))
    listing.finished.sort(reverse=True)
    return listing


def _is_unfinished(path: Path) -> bool:
    try:
        return not has_manifest(path)
    except OSError:  # Leftovers get deleted, so a read error must not make one.
        return False


def is_gone(path: Path) -> bool:
    """Return whether a checkpoint that was listed has been pruned since."""
    return all(entry.name != path.name for entry in list_directory(path.parent).finished)


def saved_after(path: Path) -> list[str]:
    """Return the names of the checkpoints that are newer than the one at ``path``."""
    serial = int(path.name.split("-")[1])
    return [entry.name for entry in list_directory(path.parent).finished if entry.serial > serial]


def list_checkpoints(directory: Path) -> list[Checkpoint]:
    """Return the finished checkpoints, oldest first."""
    metrics = _read_metrics(directory, (DamagedCheckpointError, NewerFormatError))
    return [
        Checkpoint(entry.step, None if isinstance(m, Exception) else m, directory / entry.name)
        for entry, m in reversed(metrics.items())
    ]


def candidates(directory: Path, which: int | str | None, best: Best) -> list[Entry]:
    """Return the checkpoints to try for the newest, the best or a step, in order."""
    if which == "best":
        metrics = _read_metrics(directory, (DamagedCheckpointError,))
        entries = list(metrics)
        # One that is damaged may have been the best, so it must be reported.
        damaged = [entry for entry, m in metrics.items() if isinstance(m, Exception)]
        known = {entry: m for entry, m in metrics.items() if not isinstance(m, Exception)}
        found = damaged + best_first(known, best)
    else:
        entries = list_directory(directory).finished
        found = [entry for entry in entries if which in (None, entry.step)]
    if not found and which is not None:
        wanted = "that was saved with a metric" if which == "best" else f"of step {which}"
        steps = sorted({entry.step for entry in entries})
        raise FileNotFoundError(f"{directory} has no checkpoint {wanted}; its steps are {steps}")
    return found


def best_first(metrics: dict[Entry, float | None], best: Best) -> list[Entry]:
    """Rank the checkpoints that have a metric. The earlier one wins a tie."""
    sign = 1 if best == "min" else -1
    scores = [(sign * metric, entry) for entry, metric in metrics.items() if metric is not None]
    return [entry for _, entry in sorted(scores)]


def _read_metrics(
    directory: Path, tolerated: tuple[type[Exception], ...]
) -> dict[Entry, float | Exception | None]:
    """Return each metric, or why it is unknown, as of one moment although a writer is at work."""
    metrics: dict[Entry, float | Exception | None] = {}
    while True:
        entries = list_directory(directory).finished
        if not (unread := [entry for entry in entries if entry not in metrics]):
            return {entry: metrics[entry] for entry in entries}
        for entry in unread:
            try:
                metrics[entry] = Manifest.read(directory / entry.name).metric
            except (DamagedCheckpointError, NewerFormatError, OSError) as error:
                if isinstance(error, tolerated):
                    metrics[entry] = error.with_traceback(None)
                elif not is_gone(directory / entry.name):
                    raise
        if all(e in metrics and not isinstance(metrics[e], Exception) for e in unread):
            return {entry: metrics[entry] for entry in entries}
