"""What a path that the user typed means. Every function that takes one asks here."""

import errno
import os
import re
from pathlib import Path

from pyutils._core.secrets import redact_urls

StrPath = str | os.PathLike[str]

# `pathlib` folds the two slashes into one, and then only a known scheme tells a URL from a folder.
_URL = re.compile(
    r"[a-z][a-z0-9+.-]+://|(s3a?|gc?s|az|abfss?|wasbs?|oss|r2|hdfs|hf|https?|s?ftp|file):[/\\]",
    re.IGNORECASE,
)


def as_path(value: StrPath, argument: str) -> Path:
    """Return ``value`` as a local `Path`, with ``~`` expanded. Errors name ``argument``."""
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"{argument} must be a str or os.PathLike, got {value!r}")
    text = os.fsdecode(value)
    if _URL.match(text):
        raise ValueError(
            f"{argument} is the URL {redact_urls(text)!r}, but only local paths are supported: "
            "download the file, or mount the bucket and give that folder"
        )
    return Path(os.path.expanduser(text))


def exists(path: Path) -> bool:
    """Like ``Path.exists``, but an error or a dangling link is never taken for "nothing saved"."""
    try:
        os.stat(path)
    except FileNotFoundError:
        if path.is_symlink():
            message = f"{path} links to something that is missing"
            raise FileNotFoundError(errno.ENOENT, message, os.readlink(path)) from None
        if path.parent != path:
            exists(path.parent)
        return False
    return True
