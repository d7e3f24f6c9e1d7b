"""Functions to pass as ``type=`` to argparse."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pyutils._core.paths import as_path

OptionalPath = TypeVar("OptionalPath", bound=str | os.PathLike | None)

_TRUE = ("on", "true", "yes", "1")
_FALSE = ("off", "false", "no", "0")


def bool_flag(s: str | bool) -> bool:
    """Read on/off, true/false, yes/no or 1/0, in any case, and refuse anything else.

    Args:
        s: The text of an option, or a bool.

    Returns:
        What it says.

    Example:
        >>> pyutils.bool_flag("Off")
        False
    """
    word = str(s).strip().lower()
    if word not in _TRUE + _FALSE:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(_TRUE + _FALSE)}, got {s!r}")
    return word in _TRUE


def int_or_str(arg: str) -> int | str:
    """Read an option that is a number or a word.

    Args:
        arg: The text of an option.

    Returns:
        The integer that it spells, or else the text.

    Example:
        >>> pyutils.int_or_str("8"), pyutils.int_or_str("auto")
        (8, 'auto')
    """
    try:
        return int(arg)
    except ValueError:
        return arg


def check_is_file(file_path: OptionalPath) -> OptionalPath:
    """Refuse a path that is not a file.

    Args:
        file_path: A local path, or None.

    Returns:
        The argument, with ``~`` expanded.

    Example:
        >>> pyutils.check_is_file(torch.__file__) == torch.__file__
        True
    """
    return _existing(file_path, os.path.isfile, "file")


def check_is_dir(dir_path: OptionalPath) -> OptionalPath:
    """Refuse a path that is not a directory.

    Args:
        dir_path: A local path, or None.

    Returns:
        The argument, with ``~`` expanded.

    Example:
        >>> pyutils.check_is_dir(".")
        '.'
    """
    return _existing(dir_path, os.path.isdir, "directory")


def _existing(value: Any, exists: Callable[[Any], bool], kind: str) -> Any:
    if value is None:
        return None
    try:
        path = as_path(value, f"the {kind}")
    except ValueError as error:  # argparse would print the whole URL, and not the reason.
        raise argparse.ArgumentTypeError(str(error)) from None
    if not value or not exists(path):
        raise argparse.ArgumentTypeError(f"'{value}' is not a {kind}")
    # A shell leaves the tilde in `--data=~/images` as it is.
    if not os.fsdecode(value).startswith("~"):
        return value
    return path if isinstance(value, Path) else str(path)
