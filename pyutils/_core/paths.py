"""What a path that the user typed means. Every function that takes one asks here."""

import os
import re
from pathlib import Path

from pyutils._core.warnings import warn

StrPath = str | os.PathLike[str]

# `pathlib` folds the two slashes into one, and then only a known scheme tells a URL from a folder.
_URL = re.compile(
    r"[a-z][a-z0-9+.-]+://|(s3a?|gc?s|az|abfss?|wasbs?|oss|r2|hdfs|hf|https?|s?ftp|file):[/\\]",
    re.IGNORECASE,
)


def is_url(value: StrPath) -> bool:
    return _URL.match(os.fsdecode(value)) is not None


def as_path(value: StrPath, argument: str) -> Path:
    """Return ``value`` as a local `Path`, with ``~`` expanded. Errors name ``argument``.

    Version 0.1.0 took ``~`` and URLs literally. What it saved that way is still found.
    """
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"{argument} must be a str or os.PathLike, got {value!r}")
    text = os.fsdecode(value)
    literal, expanded = Path(text), Path(os.path.expanduser(text))
    if is_url(text):
        if not os.path.lexists(literal):
            raise ValueError(
                f"{argument} is the URL {text!r}, but only local paths are supported: "
                "download the file, or mount the bucket and give that folder"
            )
        advice = "Nothing is sent to that address or read from it."
    elif expanded == literal:
        return literal
    elif os.path.lexists(literal) or (literal.parent.is_dir() and not expanded.parent.is_dir()):
        advice = f"Move it to {expanded} to use the home folder."
    else:
        return expanded
    found = literal.absolute()
    warn(f"{argument}={text!r} is taken to mean {found}. {advice}")
    return found
