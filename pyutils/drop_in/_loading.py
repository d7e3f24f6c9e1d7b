"""What the one-file loaders share: reading a dict, and loading all of it or none."""

import functools
import hashlib
import http.client
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import torch

from pyutils._core.atomic import make_directories
from pyutils._core.checks import abbreviate
from pyutils._core.nested import leaves, map_nested
from pyutils._core.optimizers import undo_by_reference
from pyutils._core.secrets import redact_urls
from pyutils._core.serialization import DamagedCheckpointError, load
from pyutils._core.stray_shards import refuse_foreign_shards

Checkpoint = Mapping[str, Any]

# torch.hub's `name-<start of the SHA-256>.pth`. Digits alone are more likely an epoch or a date.
_HASH_IN_NAME = re.compile(r"-(?!\d+\.)([0-9a-f]{8,})\.")


def load_dict(path: Path, used: Collection[str] | None = None) -> Checkpoint:
    """Load a file that holds a dict. Its entries ``used``, by default all, must be this rank's."""
    checkpoint = load(path)
    if not isinstance(checkpoint, Mapping):
        raise ValueError(f"{path} must hold a dict, but holds a {type(checkpoint).__name__}")
    refuse_foreign_shards(checkpoint if used is None else [*map(checkpoint.get, used)], path)
    return checkpoint


def load_from_url(url: str) -> Checkpoint:
    """Load a dict through torch.hub's cache, by the whole URL: many runs share a file name."""
    name = PurePosixPath(urlsplit(url).path).name
    digest = hashlib.sha256(url.encode()).hexdigest()[:16]
    path = Path(torch.hub.get_dir(), "checkpoints", f"{digest}-{name}")
    if not path.exists():
        make_directories(path.parent)
        promised = _HASH_IN_NAME.search(name)
        try:
            torch.hub.download_url_to_file(url, str(path), promised[1] if promised else None)
        except http.client.InvalidURL:  # Its message quotes the password or the query.
            message = f"Cannot download {redact_urls(url.split()[0])}: it has a login or a space"
            raise ValueError(message) from None
    try:
        return load_dict(path)
    except DamagedCheckpointError:
        path.unlink(missing_ok=True)  # Or a broken download would never be tried again.
        raise


def require_entries(checkpoint: Checkpoint, keys: Iterable[str], source: object) -> None:
    for key in keys:
        if key not in checkpoint:
            raise ValueError(f"{source} has no {key!r} entry, only {abbreviate(checkpoint, 20)}")


@contextmanager
def all_or_nothing(*targets: Any) -> Iterator[None]:
    """Give ``targets`` their present state back if the block raises."""
    with ExitStack() as stack:
        for undo in filter(None, map(_prepare_undo, targets)):
            stack.callback(undo)
        yield
        stack.pop_all()


def _prepare_undo(target: Any) -> Callable[[], object] | None:
    if hasattr(target, "param_groups"):
        return undo_by_reference(target)
    # Asking a loader for its state would start its workers.
    if not hasattr(target, "state_dict") or isinstance(target, torch.utils.data.DataLoader):
        return None
    state = target.state_dict()
    if any(map(torch.nn.parameter.is_lazy, leaves(state))):
        return None
    copy = map_nested(lambda v: v.detach().to("cpu", copy=True) if torch.is_tensor(v) else v, state)
    return functools.partial(target.load_state_dict, copy)
