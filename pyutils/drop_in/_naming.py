"""Time-stamped experiment names."""

import contextlib
import os
import random
import re
from datetime import datetime, timezone
from pathlib import PurePath

_STAMP = re.compile(r"(?:^|_)(\d{1,4})-(\d\d?)-(\d\d?)-(\d\d?)[-:](\d\d?)[-:](\d\d?)(?!\d)")


def get_expname(
    exp_name: str | None, task: str | None = None, model_type: str | None = None
) -> str:
    """Return ``exp_name``, or make up ``task_model_YY-MM-DD-HH-MM-SS_123456`` if it is None."""
    if exp_name is not None:
        return exp_name
    # Runs of a sweep share a seed and often a starting second, so the digits come from the OS.
    digits = random.SystemRandom().randrange(10**6)
    return f"{task}_{model_type}_{datetime.now(timezone.utc):%y-%m-%d-%H-%M-%S}_{digits:06d}"


def path_to_datetime(path: str | os.PathLike[str]) -> datetime:
    """Return the first time stamp in a path's last part, or ``datetime(1, 1, 1)`` if it has none.

    A stamp is ``Y-m-d-H-M-S`` or ``Y-m-d-H:M:S``, at the start of the name or after a ``_``.
    """
    for match in _STAMP.finditer(PurePath(path).name):
        year, month, day, hour, minute, second = map(int, match.groups())
        if len(match[1]) <= 2:
            year += 2000
        with contextlib.suppress(ValueError):
            return datetime(year, month, day, hour, minute, second)
    return datetime.min
