"""Asking for Kaggle credentials, without the kaggle package, which logs in on import."""

import getpass
import json
import os
import sys
from pathlib import Path

from pyutils._core.atomic import Replacement


def kaggle_setup() -> None:
    """Ask for a Kaggle user name and key, and write ``kaggle.json`` with mode 0600.

    It does nothing if Kaggle's client would find credentials, in its variables or its files.

    Example:
        >>> from unittest import mock
        >>> with mock.patch.dict("os.environ", KAGGLE_API_TOKEN="..."):
        ...     pyutils.kaggle_setup()  # There is nothing to ask.
    """
    path = _config_directory() / "kaggle.json"
    if _have_credentials(path):
        return
    try:
        if not _confirm(f"No Kaggle credentials found. Save them in {path}? [y/n] "):
            return
        credentials = {"username": _ask("User name: "), "key": _ask("API key: ", secret=True)}
    except EOFError:
        raise RuntimeError(
            "the input ended before the Kaggle credentials were complete; "
            f"set KAGGLE_API_TOKEN, or KAGGLE_USERNAME and KAGGLE_KEY, or create {path}"
        ) from None
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with Replacement(path) as replacement:
        replacement.path.chmod(0o600)
        replacement.file.write(json.dumps(credentials).encode())


def _config_directory() -> Path:
    """Return the directory in which Kaggle's client looks for ``kaggle.json``."""
    if directory := os.environ.get("KAGGLE_CONFIG_DIR"):
        return Path(directory)
    classic = Path.home() / ".kaggle"
    if sys.platform == "linux" and not classic.exists():
        return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "kaggle"
    return classic


def _have_credentials(path: Path) -> bool:
    variable = os.environ.get
    if variable("KAGGLE_API_TOKEN") or (variable("KAGGLE_USERNAME") and variable("KAGGLE_KEY")):
        return True
    classic = Path.home() / ".kaggle"
    files = (path, classic / "kaggle.json", classic / "access_token")
    return any(file.is_file() and file.stat().st_size for file in files)


def _confirm(question: str) -> bool:
    while (answer := _ask(question).lower()) not in ("y", "yes", "n", "no"):
        print("Please answer y or n.")
    return answer.startswith("y")


def _ask(prompt: str, secret: bool = False) -> str:
    # getpass reads the terminal even when the answers are piped in. Notebooks have no terminal,
    # and replace getpass with their own hidden field.
    hide = secret and (sys.stdin.isatty() or getpass.getpass.__module__ != "getpass")
    while not (answer := (getpass.getpass if hide else input)(prompt).strip()):
        pass
    return answer
