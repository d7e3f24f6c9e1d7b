"""One save, from the captured state to the finished checkpoint."""

from collections.abc import Callable
from typing import Any

from pyutils._core.nested import KeyPath, leaves_by_path
from pyutils._core.warnings import warn
from pyutils.checkpoint._digests import digests
from pyutils.checkpoint._manifest import Checksums, Manifest
from pyutils.checkpoint._pruning import why_file_is_refused
from pyutils.checkpoint._ranks import Ranks, rank_file, sharded_tensors, write_rank_file
from pyutils.checkpoint._store import Store
from pyutils.checkpoint._tree import is_dense, replace_leaves

_WORTH_SHARING = 1024


def leave_out_shared(contents: dict[str, Any], ranks: Ranks) -> None:
    """Drop the tensors that equal rank 0's, which nothing but their contents can show."""
    own: dict[KeyPath, Any] = {}

    def identify() -> dict[KeyPath, Any]:
        leaves = leaves_by_path(contents["objects"])
        tensors = {path: x for path, x in leaves if is_dense(x) and x.nbytes >= _WORTH_SHARING}
        for path, digest in digests(tensors.items()).items():
            own[path] = digest, tensors[path].stride()
        return own if ranks.rank == 0 else {}

    first = ranks.each(identify)[0] if ranks.size > 1 else {}
    shared = [path for path in own if ranks.rank > 0 and own[path] == first.get(path)]
    contents["objects"] = replace_leaves(contents["objects"], dict.fromkeys(shared))
    contents["shared"] = shared


def write_checkpoint(
    store: Store,
    ranks: Ranks,
    contents: dict[str, Any],
    *,
    step: int,
    metric: float | None,
    any_sharded: bool,
    report_refusal: Callable[[str], None],
) -> None:
    """Write, commit and prune. After an error nothing is pruned and nothing unfinished is left."""
    shards: dict[str, Any] = {}

    def loads_safely(name: str) -> bool:
        try:
            reason = why_file_is_refused(directory / name)
        except OSError:  # The save goes on, and pruning assumes the worst.
            return False
        if reason is not None:
            report_refusal(reason)
        return reason is None

    def write_own_file() -> tuple[Checksums, bool]:
        if not directory.is_dir():
            raise FileNotFoundError(
                f"rank {ranks.rank} cannot see {directory}: all ranks must share one file system"
            )
        keys = {}
        if any_sharded:
            from pyutils.checkpoint._sharded import storage_keys

            tensors = sharded_tensors(contents["objects"])
            keys = storage_keys(tensors, ranks.size)
            shards.update((key, tensors[path]) for key, path in keys.items())
        path = rank_file(directory, ranks.rank)
        return write_rank_file(path, contents, keys), loads_safely(path.name)

    def commit() -> None:
        files = {name: entry for checksums, _ in written for name, entry in checksums.items()}
        is_safe = all(is_safe for _, is_safe in written)
        store.commit(directory.name, Manifest(step, metric, ranks.size, files), is_safe)
        try:
            store.prune()
        except OSError as error:
            message = f"Step {step} is saved, but an old checkpoint remains: {error}"
            warn(message)

    if "shared" not in contents:
        leave_out_shared(contents, ranks)
    try:
        directory = store.directory / ranks.first(lambda: store.begin(step))
        written = ranks.each(write_own_file)
        if any_sharded:
            from pyutils.checkpoint._sharded import write_shards

            own = write_shards(shards, directory, ranks.group)
            written += ranks.each(lambda: (own, ranks.rank > 0 or loads_safely(".metadata")))
        ranks.first(commit)
    except BaseException:
        store.clean_up()
        raise
