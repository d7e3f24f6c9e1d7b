"""Which commit a script runs from."""

import os
import subprocess
import sys

# Without optional locks, ranks that ask together cannot get in each other's way, or the user's.
_STATUS = ("git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno")
_TIMEOUT_SECONDS = 30


def get_sha() -> str:
    """Return ``sha: ..., status: ..., branch: ...`` for the repository of the calling file.

    Falls back on the working directory's repository, and then on ``N/A`` for all three.
    Untracked files do not count as changes.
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
