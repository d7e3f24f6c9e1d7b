"""Which checkpoints a directory holds, and which of them to load."""

import functools
import os
import pickle
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pyutils._core.checks import abbreviate, check_int
from pyutils._core.paths import exists
from pyutils._core.ranks import Ranks
from pyutils._core.serialization import DamagedCheckpointError
from pyutils._core.warnings import warn
from pyutils.checkpoint._format import (
    MANIFEST,
    Best,
    Manifest,
    NewerFormatError,
    Reader,
    Record,
    Retention,
    has_manifest,
    rank_file,
    verify,
)

T = TypeVar("T")

# Where nothing can be renamed, a file with this suffix stands beside a checkpoint in the making.
UNFINISHED = ".unfinished"

_OUR_NAME = re.compile(r"save-([0-9]+)-step-([0-9]+)(\.partial|\.removed|\.unfinished)?")
# What transformers, diffusers, Lightning, torch and the one-file helpers call their checkpoints.
_FOREIGN_NAME = re.compile(
    r"\w*model[\w.-]*\.safetensors|\w*(pytorch|adapter)_model[\w.-]*\.bin"
    r"|(\w*checkpoint|ckpt)[\w.-]*\.pth?(\.tar)?|checkpoint-[0-9]+|.*\.(ckpt|distcp)"
)


class Checkpoint(NamedTuple):
    """A finished checkpoint. ``metric`` is None if it has none, or its manifest cannot be used."""

    step: int
    metric: float | None
    path: Path


class Entry(NamedTuple):
    # Age goes by `serial`, because steps go back when a run resumes from an earlier checkpoint.
    serial: int
    step: int
    path: Path


class Listing(NamedTuple):
    finished: list[Entry]  # Newest first.
    leftovers: list[Entry]


def list_directory(directory: Path) -> Listing:
    try:
        names = set(os.listdir(directory))
    except FileNotFoundError:
        if exists(directory):  # A network file system's hiccup must not look like a new run.
            raise
        names = set()
    listing = Listing([], [])
    for match in filter(None, map(_OUR_NAME.fullmatch, names)):
        name, serial, step, suffix = match.group(0, 1, 2, 3)
        is_leftover = suffix or (name + UNFINISHED in names and _is_unfinished(directory / name))
        entries = listing.leftovers if is_leftover else listing.finished
        entries.append(Entry(int(serial), int(step), directory / name))
    listing.finished.sort(reverse=True)
    return listing


def _is_unfinished(path: Path) -> bool:
    try:
        return not has_manifest(path)
    except OSError:  # Leftovers get deleted, so a read error must not make one.
        return False


def was_pruned(entry: Entry) -> bool:
    return entry not in list_directory(entry.path.parent).finished


def is_checkpoint(path: Path) -> bool:
    """Return whether ``path`` is one checkpoint, rather than a directory of them."""
    has_files = (path / MANIFEST).exists() and rank_file(path, 0).exists()
    return has_files or _OUR_NAME.fullmatch(path.name) is not None


def check_never_saved(directory: Path) -> None:
    """Raise if a directory with no checkpoints is probably not where a new run was meant to be."""
    if is_checkpoint(directory):
        raise ValueError(
            f"{directory} is one checkpoint. Give the directory above it, {directory.parent}, "
            "and pass the step to restore. Its name there must be like save-000001-step-1200."
        )
    if not exists(directory):
        return
    if foreign := sorted(filter(_FOREIGN_NAME.fullmatch, os.listdir(directory))):
        raise ValueError(
            f"{directory} holds {abbreviate(foreign)}, which no Checkpointer wrote. Load that "
            f"yourself, and give the Checkpointer a directory such as {directory / 'checkpoints'}."
        )
    if found := next(directory.glob(f"*/save-*-step-*/{MANIFEST}"), None):
        raise ValueError(
            f"{directory} has no checkpoints, but {found.parents[1]} has. Give that directory to "
            "resume, or a new one to start afresh."
        )


def read_manifests(directory: Path, *tolerated: type[Exception]) -> dict[Entry, Manifest | None]:
    """Return the manifests as of one moment, newest first, with None for a tolerated error."""
    found: dict[Entry, Manifest | None] = {}
    while True:
        entries = list_directory(directory).finished
        unread = [entry for entry in entries if entry not in found]
        for entry in unread:
            try:
                found[entry] = Manifest.read(entry.path)
            except (DamagedCheckpointError, NewerFormatError, OSError) as error:
                if isinstance(error, tolerated):
                    found[entry] = None
                elif not was_pruned(entry):
                    raise
        if all(found.get(entry) for entry in unread):  # Else a writer may have pruned one.
            return {entry: found[entry] for entry in entries}


def resolve_retention(
    entries: list[Entry], newest: Manifest | None, given: Mapping[str, Any]
) -> Retention:
    """Return the options ``given``, and for the others what the directory records."""
    if not entries:
        return Retention(**given)
    if newest is not None and newest.retention is not None:
        return replace(newest.retention, **given)
    directions = set()
    for entry in () if "best" in given else entries:
        with suppress(DamagedCheckpointError, FileNotFoundError, pickle.UnpicklingError):
            directions.add(Record.read(entry.path, 0).best)
    best = directions.pop() if len(directions) == 1 else None
    return replace(Retention(keep=None, best=best), **given)


def check_which(step: Any) -> int | str | None:
    if isinstance(step, str) and step != "best":
        raise ValueError(f"step must be an integer, 'best' or None, got {step!r}")
    return step if step is None or isinstance(step, str) else check_int("step", step, 0)


def candidates(directory: Path, which: int | str | None, given: Mapping[str, Any]) -> list[Entry]:
    """Return the checkpoints to try for the newest, the best or a step, in order."""
    if which == "best":
        manifests = read_manifests(directory, DamagedCheckpointError)
        entries = list(manifests)
        best = resolve_retention(entries, next(filter(None, manifests.values()), None), given).best
        ranked = best_first(manifests.items(), best or "min")
        if best is None and ranked[:1] != best_first(manifests.items(), "max")[:1]:
            raise ValueError(
                f"{directory} does not record whether the lowest or the highest metric is best. "
                "Pass best='min' or best='max'."
            )
        # One that is damaged may have been the best, so it must be reported.
        found = [entry for entry in entries if manifests[entry] is None] + ranked
    else:
        entries = list_directory(directory).finished
        found = [entry for entry in entries if which in (None, entry.step)]
    if not entries:
        check_never_saved(directory)
    if not found and which is not None:
        wanted = "that was saved with a metric" if which == "best" else f"of step {which}"
        steps = sorted({entry.step for entry in entries})
        raise FileNotFoundError(f"{directory} has no checkpoint {wanted}; its steps are {steps}")
    return found


def best_first(manifests: Iterable[tuple[Entry, Manifest | None]], best: Best) -> list[Entry]:
    """Rank the checkpoints that have a metric. The earlier one wins a tie."""
    sign = 1 if best == "min" else -1
    scores = [(sign * m.metric, entry) for entry, m in manifests if m and m.metric is not None]
    return [entry for _, entry in sorted(scores)]


def read_first_sound(
    find: Callable[[], list[Entry]],
    read: Callable[[Entry, Reader], T],
    ranks: Ranks,
    note: Callable[[Path, Exception | None], None] = lambda *_: None,
) -> T | None:
    """Return what ``read`` makes of the first sound checkpoint, or None if ``find`` gives none.

    A damaged one is passed over with a warning. A read error is raised, since it may pass, and
    falling back would throw training away. ``note`` hears on rank 0 how each verification ended.
    """
    entries = ranks.first(find)
    problems: list[str] = []
    while entries:
        entry, manifest = entries.pop(0), None
        try:
            manifest = verify(entry.path, ranks)
            if ranks.rank == 0:
                note(entry.path, None)
            result = read(entry, Reader(entry.path, manifest, ranks))
        except (OSError, DamagedCheckpointError) as error:
            if ranks.first(functools.partial(was_pruned, entry)):  # The writer has a newer one.
                if not (entries := ranks.first(find)):
                    raise
                problems = []
                continue
            if manifest is None and ranks.rank == 0:
                note(entry.path, error)
            if manifest is not None or isinstance(error, OSError):
                raise
            problems.append(str(error))
        else:
            for problem in problems:
                warn(f"Passing over a damaged checkpoint for step {manifest.step}: {problem}")
            return result
    if problems:
        raise DamagedCheckpointError(
            f"Every checkpoint that could be restored from {entry.path.parent} is damaged. "
            "To start afresh, move them away.\n" + "\n".join(problems)
        )
    return None
