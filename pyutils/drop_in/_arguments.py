"""Functions to pass as ``type=`` to argparse."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pyutils._core.paths import as_path, is_url

OptionalPath = TypeVar("OptionalPath", bound=str | os.PathLike | None)

_TRUE = ("on", "true", "yes", "1")
_FALSE = ("off", "false", "no", "0")


def bool_flag(s: str | bool) -> bool:
    """Read on/off, true/false, yes/no or 1/0, in any case."""
    word = str(s).strip().lower()
    if word not in _TRUE + _FALSE:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(_TRUE + _FALSE)}, got {s!r}")
    return word in _TRUE


def int_or_str(arg: str) -> int | str:
    """Return the integer that the text spells, or else the text."""
    try:
        return int(arg)
    except ValueError:
        return arg


def check_is_file(file_path: OptionalPath) -> OptionalPath:
    """Return the argument, with ``~`` expanded, if it is None or names a file."""
    return _existing(file_path, os.path.isfile, "file")


def check_is_dir(dir_path: OptionalPath) -> OptionalPath:
    """Return the argument, with ``~`` expanded, if it is None or names a directory."""
    return _existing(dir_path, os.path.isdir, "directory")


def _existing(value: Any, exists: Callable[[Any], bool], kind: str) -> Any:
    if value is None:
        return None
    path = value
    # A shell leaves the tilde in `--data=~/images` as it is.
    if os.fsdecode(value).startswith("~"):
        expanded = as_path(value, kind)
        path = expanded if isinstance(value, Path) else str(expanded)
    if not exists(path):
        hint = ": only local paths are supported" if is_url(value) else ""
        raise argparse.ArgumentTypeError(f"'{value}' is not a {kind}{hint}")
    return path
