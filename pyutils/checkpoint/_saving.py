"""One save, from the captured record to the finished checkpoint."""

import hashlib
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist

from pyutils._core.nested import KeyPath, leaves_by_path
from pyutils._core.ranks import Ranks
from pyutils.checkpoint import _tensors
from pyutils.checkpoint._format import Checksums, Manifest, Record, rank_file, why_file_is_refused
from pyutils.checkpoint._store import Store

_WORTH_SHARING = 1024
_BROADCAST_SIZE = 64 << 20


class Save:
    """Writes ``record``, which shares its tensors with the objects until `copy_to_host`."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self._compared: set[KeyPath] = set()

    def gpu_layouts(self) -> dict[str, bytes]:
        """Return a digest of the paths and layouts of each object's tensors on GPUs."""
        layouts: dict[str, Any] = {}
        for path, x in self._worth_sharing(_tensors.is_on_gpu).items():
            layout = repr((path, x.dtype, x.shape, x.stride())).encode()
            layouts.setdefault(str(path[0]), hashlib.sha256()).update(layout)
        return {name: digest.digest() for name, digest in layouts.items()}

    @torch.inference_mode(False)
    def share_on_gpus(self, names: Collection[str], ranks: Ranks) -> None:
        """Drop the GPU tensors that equal rank 0's, without copying any to the host.

        Rank 0 broadcasts them, so the objects ``names`` must have one layout on all ranks.
        """
        on_gpus = self._worth_sharing(_tensors.is_on_gpu)
        tensors = [item for name in sorted(names) for item in on_gpus.items() if item[0][0] == name]
        shared, buffer = [], tensors[0][1].new_empty(_BROADCAST_SIZE, dtype=torch.uint8)
        for path, tensor in tensors:
            is_equal = ranks.rank > 0
            for part in _tensors.as_bytes(tensor).split(_BROADCAST_SIZE):
                own = part.to(buffer.device)
                first = buffer[: len(own)] if ranks.rank > 0 else own
                dist.broadcast(first, group=ranks.group, group_src=0)
                is_equal = is_equal and torch.equal(first, own)
            shared += [path] * is_equal
        self._compared.update(path for path, _ in tensors)
        self._leave_out(shared)

    def copy_to_host(self) -> None:
        self.record.objects = _tensors.snapshot(self.record.objects, pinned=True)

    def write(
        self, store: Store, label: Manifest, has_shards: bool, report: Callable, ranks: Ranks
    ) -> None:
        """Write, commit and prune. After an error nothing is pruned or left unfinished.

        ``report`` hears why safe loading would refuse a file.
        """
        record, shards = self.record, dict[str, Any]()

        def loads_safely(name: str) -> bool:
            try:
                reason = why_file_is_refused(directory / name)
            except OSError:  # The save goes on, and pruning assumes the worst.
                return False
            if reason is not None:
                report(reason)
            return reason is None

        def write_own_file() -> tuple[Checksums, bool]:
            if not directory.is_dir():
                raise FileNotFoundError(
                    f"rank {ranks.rank} cannot see {directory}: ranks must share one file system"
                )
            if has_shards:
                tensors = _tensors.sharded_tensors(record.objects)
                record.sharded = _sharded.storage_keys(tensors, ranks.size)
                shards.update((key, tensors[path]) for key, path in record.sharded.items())
            path = rank_file(directory, ranks.rank)
            return record.write(path), loads_safely(path.name)

        if has_shards:
            from pyutils.checkpoint import _sharded
        if ranks.size > 1:
            self._share_by_digest(ranks)
        try:
            directory = store.directory / ranks.first(lambda: store.begin(label.step, ranks.size))
            written = ranks.each(write_own_file)
            if has_shards:
                own = _sharded.write_shards(shards, directory, ranks.group)
                written += ranks.each(lambda: (own, ranks.rank > 0 or loads_safely(".metadata")))
            label.files.update(item for checksums, _ in written for item in checksums.items())
            is_safe = all(is_safe for _, is_safe in written)
            ranks.first(lambda: store.commit(directory.name, label, is_safe))
        except BaseException:
            store.clean_up()
            raise

    def _share_by_digest(self, ranks: Ranks) -> None:
        own: dict[KeyPath, Any] = {}

        def identify() -> dict[KeyPath, Any]:
            tensors = self._worth_sharing(_tensors.is_dense)
            for path, digest in _tensors.digests(tensors.items()).items():
                own[path] = digest, tensors[path].stride()
            return own if ranks.rank == 0 else {}

        first = ranks.each(identify)[0]
        self._leave_out([path for path in own if ranks.rank > 0 and own[path] == first.get(path)])

    def _worth_sharing(self, wanted: Callable[[Any], bool]) -> dict[KeyPath, torch.Tensor]:
        return {
            path: value
            for path, value in leaves_by_path(self.record.objects)
            if wanted(value) and value.nbytes >= _WORTH_SHARING and path not in self._compared
        }

    def _leave_out(self, shared: list[KeyPath]) -> None:
        self.record.objects = _tensors.replace_leaves(self.record.objects, dict.fromkeys(shared))
        self.record.shared += shared
