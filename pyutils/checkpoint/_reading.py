"""Finding the checkpoint to load: the first in line that passes verification."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pyutils._core.checks import check_int
from pyutils._core.serialization import DamagedCheckpointError
from pyutils._core.warnings import warn
from pyutils.checkpoint._catalog import Entry, is_gone
from pyutils.checkpoint._manifest import Manifest
from pyutils.checkpoint._ranks import Ranks

T = TypeVar("T")


def check_which(step: Any) -> int | str | None:
    if isinstance(step, str) and step != "best":
        raise ValueError(f"step must be an integer, 'best' or None, got {step!r}")
    return step if step is None or isinstance(step, str) else check_int("step", step, 0)


def verify(path: Path, ranks: Ranks) -> Manifest:
    def verify_share() -> Manifest:
        manifest = Manifest.read(path)
        manifest.verify(path, ranks.rank, ranks.size)
        return manifest

    return ranks.each(verify_share)[0]


def read_first_sound(
    directory: Path,
    ranks: Ranks,
    find: Callable[[], list[Entry]],
    read: Callable[[Path, Manifest], T],
    note: Callable[[Path, Exception | None], None] | None = None,
) -> T | None:
    """Return what ``read`` makes of the first sound checkpoint, or None if ``find`` gives none.

    A damaged one is passed over with a warning. A read error is raised, since it may pass, and
    falling back would throw training away. ``note`` hears how each verification ended.
    """
    note = note or (lambda *_: None)
    entries = ranks.first(find)
    problems: list[str] = []
    while entries:
        path, manifest = directory / entries.pop(0).name, None
        try:
            manifest = verify(path, ranks)
            note(path, None)
            result = read(path, manifest)
        except (OSError, DamagedCheckpointError) as error:
            if ranks.first(functools.partial(is_gone, path)):  # The writer has a newer one.
                entries, problems = ranks.first(find), []
                continue
            if manifest is None:
                note(path, error)
            if manifest is not None or isinstance(error, OSError):
                raise
            problems.append(str(error))
        else:
            for problem in problems:
                message = f"Passing over a damaged checkpoint for step {manifest.step}: {problem}"
                warn(message)
            return result
    if problems:
        raise DamagedCheckpointError(
            f"Every checkpoint that could be restored from {directory} is damaged. "
            "To start afresh, move them away.\n" + "\n".join(problems)
        )
    return None
