"""DTensors, which go through ``torch.distributed.checkpoint``. Slow to import: do so on use."""

import copyreg
import dataclasses
import enum
import os
import pickle
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import torch.distributed.tensor as dtensor
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.tensor import DTensor, Placement, Replicate

from pyutils._core.atomic import errors_naming, move_file
from pyutils._core.nested import KeyPath, map_by_path
from pyutils._core.ranks import Group
from pyutils._core.wrappers import strip_prefixes
from pyutils.checkpoint._format import Checksums, create_file
from pyutils.checkpoint._tensors import replace_leaves


def storage_keys(tensors: Mapping[KeyPath, DTensor], world_size: int) -> dict[str, KeyPath]:
    """Give each tensor a name that is the same on the ranks which share it, and on no other."""
    keys: dict[str, KeyPath] = {}
    for path, tensor in tensors.items():
        key = ".".join(map(str, path))
        if tensor.device_mesh.size() < world_size:
            # Two pipeline stages both have an "optim.state.0.exp_avg".
            key += f"@{int(tensor.device_mesh.mesh.min())}"
        while key in keys:
            key += "'"
        keys[key] = path
    return keys


def write_shards(tensors: dict[str, DTensor], directory: Path, group: Group) -> Checksums:
    """Write the tensors together with all other ranks, and return this rank's files."""
    files = _ChecksummedFiles()
    # Its own syncing comes before it has flushed its buffers, so `create_file` does that instead.
    writer = _Writer(directory, sync_files=False)
    if all(tensor.device.type == "cpu" for tensor in tensors.values()):
        # Copying ahead uses the current GPU's stream, and in a new thread that GPU is number 0.
        writer.per_thread_copy_ahead = 0
    writer.fs = files
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    with _first_failure():
        dcp.save(tensors, storage_writer=writer, planner=planner, process_group=group)
    return files.checksums


def read_sharded(
    states: dict[str, Any],
    keys: Mapping[str, KeyPath],
    directory: Path,
    like: Mapping[KeyPath, torch.Tensor],
) -> dict[str, Any]:
    """Fill in the shards of ``states``, and split each tensor as its match in ``like`` is split.

    How it was saved does not matter. Uses no collectives.
    """
    layouts = _Layouts(like)
    states = map_by_path(layouts.distribute, states)
    if not (keys := {key: path for key, path in keys.items() if path[0] in states}):
        return states
    reader = _SafeReader(directory)
    saved: dict[str, Any] = reader.read_metadata().state_dict_metadata
    tensors = {
        key: layouts.empty(path, saved[key].size, saved[key].properties.dtype)
        for key, path in keys.items()
    }
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
    with _first_failure(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(tensors, storage_reader=reader, planner=planner, no_dist=True)
    return replace_leaves(states, {path: tensors[key] for key, path in keys.items()})


class _Layouts:
    def __init__(self, like: Mapping[KeyPath, torch.Tensor]) -> None:
        self._like = {**{_bare(path): value for path, value in like.items()}, **like}

    def empty(self, path: KeyPath, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        like = self._find(path)
        if like is not None and like.shape == shape:
            device = like.device if isinstance(like, DTensor) else "cpu"
            return torch.empty_like(like, dtype=dtype, device=device, requires_grad=False)
        if isinstance(like, DTensor):
            placements = _placements(like, shape)
            return dtensor.empty(
                shape, dtype=dtype, device_mesh=like.device_mesh, placements=placements
            )
        return torch.empty(shape, dtype=dtype, device="cpu")

    def distribute(self, path: KeyPath, value: Any) -> Any:
        """Cut this rank's part from a whole tensor, if the live object wants it sharded."""
        like = self._find(path)
        if not isinstance(like, DTensor) or getattr(value, "ndim", None) != like.ndim:
            return value
        placements = _placements(like, value.shape)
        return dtensor.distribute_tensor(value, like.device_mesh, placements, src_data_rank=None)

    def _find(self, path: KeyPath) -> torch.Tensor | None:
        options = (path, _bare(path), path[:3])
        return next((self._like[option] for option in options if option in self._like), None)


def _bare(path: KeyPath) -> KeyPath:
    return (path[0], *(strip_prefixes(key) if isinstance(key, str) else key for key in path[1:]))


def _placements(like: DTensor, shape: torch.Size) -> Sequence[Placement]:
    """Follow ``like.new_zeros(shape)``, which is how Adafactor makes its smaller state."""
    return like.placements if shape == like.shape else [Replicate()] * like.device_mesh.ndim


@contextmanager
def _first_failure() -> Iterator[None]:
    """Raise a rank's own error. Its wrapper is a `BaseException`, which callers would miss."""
    try:
        yield
    except dcp.CheckpointException as wrapper:
        raise wrapper.failures[min(wrapper.failures)][0] from wrapper


class _ChecksummedFiles(FileSystem):
    def __init__(self) -> None:
        self.checksums: Checksums = {}

    def create_stream(self, path: str | os.PathLike, mode: str) -> Any:  # type: ignore[override]
        return create_file(Path(path), self.checksums)

    def rename(self, path: str | os.PathLike, new_path: str | os.PathLike) -> None:
        move_file(Path(path), Path(new_path))
        self.checksums[Path(new_path).name] = self.checksums.pop(Path(path).name)


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """Leave out the directory's path, which is about to change."""


class _SafeReader(dcp.FileSystemReader):
    """torch's own reader gives the metadata to ``pickle.load``, which runs whatever it holds."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        path = Path(self.path, ".metadata")
        try:
            return _read_metadata(path)
        except pickle.UnpicklingError as error:
            raise pickle.UnpicklingError(f"Cannot load {path}: it holds {error}") from None


def why_metadata_is_refused(path: Path) -> str | None:
    """Return why `read_sharded` would refuse the metadata, to which a later torch may add."""
    try:
        _read_metadata(path)
    except pickle.UnpicklingError as error:
        return f"{error}. Upgrade pyutils for this version of torch."
    return None


def _read_metadata(path: Path) -> dcp.Metadata:
    with errors_naming(path), open(path, "rb") as file:
        return _MetadataUnpickler(file).load()


class _MetadataUnpickler(pickle.Unpickler):
    """Takes sizes, dtypes, layouts, and the dataclasses and enums that describe the files."""

    _MODULES = (dcp.Metadata.__module__, FileSystem.__module__)

    def find_class(self, module: str, name: str) -> Any:
        found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        is_record = isinstance(found, type) and (
            dataclasses.is_dataclass(found) or issubclass(found, enum.Enum)
        )
        make_layout = copyreg.dispatch_table[torch.layout](torch.strided)[0]
        if (
            (is_record and found.__module__ in self._MODULES)
            or isinstance(found, torch.dtype)
            or found is torch.Size
            or found is make_layout
        ):
            return found
        raise pickle.UnpicklingError(f"{module}.{name}, which safe loading refuses")
