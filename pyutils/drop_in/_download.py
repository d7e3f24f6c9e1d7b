"""Checkpoints given by URL, kept in torch.hub's cache."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import torch

from pyutils._core.atomic import atomic_write, make_directories
from pyutils._core.serialization import DamagedCheckpointError
from pyutils.drop_in._files import load_dict

# torch.hub's `name-<start of the SHA-256>.pth`. Digits alone are more likely an epoch or a date.
_HASH_IN_NAME = re.compile(r"-(?!\d+\.)([0-9a-f]{8,})\.")


def load_from_url(url: str) -> Mapping[str, Any]:
    name = PurePosixPath(urlsplit(url).path).name or "checkpoint"
    path = _place_in_cache(url, name)
    if path.exists():
        return load_dict(path)
    promised = _HASH_IN_NAME.search(name)
    torch.hub.download_url_to_file(url, str(path), promised[1] if promised else None)
    try:
        return load_dict(path)
    except DamagedCheckpointError:
        path.unlink(missing_ok=True)  # Or a broken download would never be tried again.
        raise


def _place_in_cache(url: str, name: str) -> Path:
    """Return torch.hub's place for the file, unless another URL is known to have taken it."""
    folder = Path(torch.hub.get_dir(), "checkpoints")
    # Many runs publish a `checkpoint.pth`, and torch.hub goes by that name alone.
    digest = hashlib.sha256(url.encode()).hexdigest()[:16]
    owner = folder / f".{name}.source"
    if owner.exists():
        return folder / (name if owner.read_text() == digest else f"{digest}-{name}")
    if not (folder / name).exists():
        make_directories(folder)
        with atomic_write(owner) as file:
            file.write(digest.encode())
    return folder / name
