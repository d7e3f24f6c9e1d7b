"""What identifies an experiment: its name, its commit and its seed."""

import contextlib
import os
import random
import re
import subprocess
import sys
from datetime import datetime, timezone
from pathlib import PurePath

import numpy as np
import torch

from pyutils._core.checks import check_int

_STAMP = re.compile(r"(?:^|_)(\d{1,4})-(\d\d?)-(\d\d?)-(\d\d?)[-:](\d\d?)[-:](\d\d?)(?!\d)")
# Without optional locks, ranks that ask together cannot get in each other's way, or the user's.
_STATUS = ("git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno")
_TIMEOUT_SECONDS = 30


def get_expname(
    exp_name: str | None, task: str | None = None, model_type: str | None = None
) -> str:
    """Name a run. The name does not depend on the seed, so make it on one rank and share it.

    Args:
        exp_name: The name, if one was chosen.
        task: The first part of a made-up name.
        model_type: Its second part.

    Returns:
        ``exp_name``, or ``task_model_YY-MM-DD-HH-MM-SS_123456`` in UTC if that is None.

    Example:
        >>> pyutils.get_expname(None, "mlm", "bert")[:9]
        'mlm_bert_'
    """
    if exp_name is not None:
        return exp_name
    # Runs of a sweep share a seed and often a starting second, so the digits come from the OS.
    digits = random.SystemRandom().randrange(10**6)
    return f"{task}_{model_type}_{datetime.now(timezone.utc):%y-%m-%d-%H-%M-%S}_{digits:06d}"


def path_to_datetime(path: str | os.PathLike[str]) -> datetime:
    """Read the time in a run's name, as a key to sort by.

    Args:
        path: Its last part has ``Y-m-d-H-M-S`` or ``Y-m-d-H:M:S``, at the start or after a ``_``.

    Returns:
        The first such time, or ``datetime(1, 1, 1)`` if there is none.

    Example:
        >>> pyutils.path_to_datetime("runs/mlm_19-03-02-10-00-00").year
        2019
    """
    for match in _STAMP.finditer(PurePath(path).name):
        year, month, day, hour, minute, second = map(int, match.groups())
        if len(match[1]) <= 2:
            year += 2000
        with contextlib.suppress(ValueError):
            return datetime(year, month, day, hour, minute, second)
    return datetime.min


def get_sha() -> str:
    """Describe the repository of the calling file, or else that of the working directory.

    Returns:
        ``sha: ..., status: ..., branch: ...``, each ``N/A`` outside git. Untracked files do not
        count as changes.

    Example:
        >>> pyutils.get_sha().startswith("sha: ")
        True
    """
    caller = sys._getframe(1).f_globals.get("__file__")
    description = None
    if caller and os.path.isfile(caller):
        description = _describe(os.path.dirname(os.path.realpath(caller)))
    return description or _describe(os.curdir) or "sha: N/A, status: N/A, branch: N/A"


def _describe(directory: str) -> str | None:
    try:
        output = subprocess.run(
            _STATUS, cwd=directory, capture_output=True, check=True, timeout=_TIMEOUT_SECONDS
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    sha, status, branch = "N/A", "clean", "N/A"
    for line in output.decode(errors="replace").splitlines():
        match line.split(" "):
            case ["#", "branch.oid", commit] if commit != "(initial)":
                sha = commit
            case ["#", "branch.head", name]:
                branch = "HEAD" if name == "(detached)" else name
            case [kind, *_] if kind != "#":
                status = "has uncommitted changes"
    return f"sha: {sha}, status: {status}, branch: {branch}"


def fix_random_seeds(seed: int = 0) -> None:
    """Seed Python's, numpy's and torch's generators, those of every device included.

    Args:
        seed: From 0 to 2**64 - 1. NumPy gets its low 32 bits.

    Example:
        >>> pyutils.fix_random_seeds(7)
    """
    seed = check_int("seed", seed, minimum=0, maximum=2**64 - 1)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def set_random_seeds(seed: int, n_gpu: int) -> None:
    """The same as `fix_random_seeds`.

    Args:
        seed: From 0 to 2**64 - 1.
        n_gpu: Unused, since torch seeds every GPU.

    Example:
        >>> pyutils.set_random_seeds(7, n_gpu=0)
    """
    fix_random_seeds(seed)
