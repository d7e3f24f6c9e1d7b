"""``torch.save`` with honest errors, and the package's one safe ``torch.load``."""

import argparse
import errno
import functools
import pathlib
import pickle
import re
import sys
import threading
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any, BinaryIO

import numpy as np
import torch

from pyutils._core.atomic import Replacement, atomic_write, errors_naming, make_directories
from pyutils._core.memory import is_oom_error
from pyutils._core.paths import StrPath, as_path
from pyutils._core.stray_shards import refuse_foreign_shards
from pyutils._core.warnings import warn

READ_SIZE = 1 << 20

_ZIP_MAGIC = b"PK\x03\x04"
_ZIP_DIRECTORY_FLAG = 0x10
# What is often found under a checkpoint's name, by how it starts.
_OTHER_FILES = {
    rb"version https://(git-lfs|hawser)": "a Git LFS pointer. Run `git lfs pull` to get the file",
    rb"/annex/objects/": "a git-annex pointer. Run `git annex get` to get the file",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": "a web page. Download the file again",
    rb"\x1f\x8b": "a gzip archive. Unpack it first",
    rb"\x89HDF": "an HDF5 file",
    rb"\x93NUMPY": "a NumPy array file",
    rb"GGUF": "a GGUF file",
}
_allow_list_lock = threading.RLock()


class DamagedCheckpointError(RuntimeError):
    """A checkpoint no longer holds the bytes that were written."""


def save_atomically(obj: object, path: StrPath, *args: Any, **kwargs: Any) -> None:
    """``torch.save`` to a path, atomically."""
    with atomic_write(path) as file, unmasked_write_errors():
        torch.save(obj, file, *args, **kwargs)


def write_weights(weights: Mapping[str, Any], path: StrPath) -> None:
    """Write a state dict atomically: as safetensors if ``path`` ends so, else by ``torch.save``."""
    path = as_path(path, "path")
    make_directories(path.parent)
    if path.suffix.lower() != ".safetensors":
        save_atomically(weights, path)
        return
    safetensors = _import_safetensors()
    tensors, storages = {}, set()
    for name, value in weights.items():
        if not isinstance(value, torch.Tensor):
            raise ValueError(
                f"safetensors holds only tensors, but {name!r} is a {type(value).__name__}: "
                f"write to {path.with_suffix('.pt')} instead"
            )
        # The format has no ties, and a strict load wants every name.
        storage = value.untyped_storage().data_ptr()
        tensors[name] = (value.clone() if storage in storages else value).contiguous()
        storages.add(storage)
    with errors_naming(path), Replacement(path) as replacement:
        try:
            safetensors.torch.save_file(tensors, replacement.path_for_library(), {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error


def _import_safetensors() -> ModuleType:
    try:
        import safetensors.torch
    except ModuleNotFoundError as error:
        message = "This file needs the optional safetensors package: pip install safetensors"
        raise ModuleNotFoundError(message, name="safetensors") from error
    return safetensors


@contextmanager
def unmasked_write_errors() -> Iterator[None]:
    """Raise what stopped ``torch.save``, not the `RuntimeError` from then closing its archive."""
    unrelated = sys.exc_info()[1]
    try:
        yield
    except RuntimeError as error:
        cause = error.__context__
        if cause is not unrelated and isinstance(cause, (OSError, KeyboardInterrupt, SystemExit)):
            raise cause from None
        raise


def safe_torch_load(path: StrPath) -> Any:
    """Load a ``torch.save`` or safetensors file onto the CPU, without running code from it.

    Beside what ``weights_only=True`` allows, it takes namespaces, paths and NumPy's values.

    Raises:
        DamagedCheckpointError: The file fails its checksums, is cut short, or is something else.
        pickle.UnpicklingError: It holds a class that is not allowed.
        ValueError: It holds another rank's shard of a DTensor.
    """
    file = as_path(path, "path")
    contents = load(file)
    refuse_foreign_shards(contents, file)
    return contents


def load(path: StrPath, *, check_crcs: bool = True, mmap: bool = False) -> Any:
    """Do the work of `safe_torch_load`. Errors name the file."""
    with _open_to_read(path) as file:
        head = file.read(64)
        for pattern, kind in _OTHER_FILES.items():
            if re.match(pattern, head) and not _is_safetensors(head):
                raise DamagedCheckpointError(f"{path} is not a checkpoint, but {kind}.")
        is_zip = head.startswith(_ZIP_MAGIC)
        try:
            if _is_safetensors(head):
                return _import_safetensors().torch.load_file(path)
            if is_zip and check_crcs:
                _check_zip(file)
            file.seek(0)
            # `weights_only` is left to default to True, so that torch's override variable works.
            with _wider_allow_list():
                return torch.load(path if mmap else file, map_location="cpu", mmap=mmap)
        except Exception as error:
            if not _is_the_files_fault(error):
                raise
            raise _explain(path, error, is_zip) from error


@contextmanager
def _open_to_read(path: StrPath) -> Iterator[Any]:
    """Open a file, and raise what stopped a read, which torch and zipfile report as damage."""
    with errors_naming(path), open(path, "rb") as file:
        reader = _Reader(file)
        try:
            yield reader
        except Exception:
            if reader.errors:
                raise reader.errors[0] from None
            raise


class _Reader:
    def __init__(self, file: Any) -> None:
        self.errors: list[BaseException] = []
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable
        for name in ("read", "readinto", "readline"):
            setattr(self, name, functools.partial(self._watch, getattr(file, name), self.errors))

    @staticmethod
    def _watch(read: Callable[..., Any], errors: list[BaseException], *args: Any) -> Any:
        try:
            return read(*args)
        except (OSError, KeyboardInterrupt, SystemExit) as error:
            errors.append(error)
            raise


def is_archive(path: StrPath) -> bool:
    """Whether `load` checks this file's CRCs. Unlike ``zipfile.is_zipfile``, it hides no error."""
    with _open_to_read(path) as file:
        return file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC


def _is_safetensors(head: bytes) -> bool:
    # Such a file starts with the 64-bit length of a JSON object, which is far below 4 GiB.
    return head[4:9] == b"\0\0\0\0{"


def warn_if_refused(path: StrPath) -> None:
    """Say at saving time, rather than after a crash, that `load` will refuse a file."""
    if reason := why_refused(path):
        warn(f"The new checkpoint holds {reason}")


def why_refused(path: StrPath) -> str | None:
    """Return why `load` would refuse a file that ``torch.save`` wrote, or None if it would not."""
    with _open_to_read(path) as file:
        try:
            unusual = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        except pickle.UnpicklingError as error:
            return f"something that safe loading refuses ({error})."
    names = sorted(set(unusual) - {name for _, name in _plain_data_types()})
    return _advice(names) if names else None


def _check_zip(file: BinaryIO) -> None:
    with zipfile.ZipFile(file) as archive:
        records = archive.infolist()
        # After set_crc32_options(False), torch writes 0 for every CRC.
        has_crcs = any(record.CRC for record in records)
        for record in records:
            # torch reads nothing from a record marked as a directory, and returns stale memory.
            if record.external_attr & _ZIP_DIRECTORY_FLAG and record.file_size:
                raise zipfile.BadZipFile(f"Bad attributes for file {record.filename!r}")
            with archive.open(record) as contents:
                while has_crcs and contents.read(READ_SIZE):
                    pass


def _is_the_files_fault(error: Exception) -> bool:
    if isinstance(error, OSError):
        # A damaged offset shows up as a seek to a negative position.
        return error.errno in (None, errno.EINVAL)
    return not (isinstance(error, (Warning, ImportError)) or is_oom_error(error))


def _explain(path: StrPath, error: Exception, is_zip: bool) -> Exception:
    if isinstance(error, pickle.UnpicklingError):
        # torch wraps the unpickler's own reason in advice that does not apply here.
        reason = str(error.__context__ if error.__suppress_context__ else error)
        if refused := re.search(r"GLOBAL (\S+) (was not an allowed|whose module)", reason):
            doubt = "" if is_zip else " Its format has no checksums, so it may just be damaged."
            advice = _advice([refused[1]])
            return pickle.UnpicklingError(f"Cannot load {path}: it holds {advice}{doubt}")
        return pickle.UnpicklingError(
            f"Cannot load {path}: torch's safe unpickler stopped with {reason!r}. Either the file "
            "is damaged or not a checkpoint, or it needs the full unpickler: if you trust it, set "
            "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1."
        )
    return DamagedCheckpointError(
        f"Cannot load {path}: it is damaged, cut short or not a checkpoint "
        f"({type(error).__name__}: {error})"
    )


def _advice(names: list[str]) -> str:
    listed = ", ".join(names)
    return (
        f"{listed}, which safe loading refuses. If you trust the file, call "
        f"torch.serialization.add_safe_globals([{listed}]) before loading, load inside "
        "torch.serialization.safe_globals(...), or set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1."
    )


@contextmanager
def _wider_allow_list() -> Iterator[None]:
    # torch keeps one list for the process, and `safe_globals` removes on exit all that it was
    # given. So take turns, and leave out what the user has already allowed.
    with _allow_list_lock:
        present = set(torch.serialization.get_safe_globals())
        with torch.serialization.safe_globals([*(_plain_data_types() - present)]):
            yield


@functools.cache
def _plain_data_types() -> frozenset[Any]:
    """Return (object, name in the pickle) pairs, under the names that any version has written."""
    dtypes = {type(np.dtype(code)) for code in np.typecodes["All"]}
    by_name: dict[str, Any] = {
        f"{kind.__module__}.{kind.__qualname__}": kind
        # `bytes` is how the data of an empty array is pickled.
        for kind in (argparse.Namespace, bytes, np.ndarray, np.dtype, *dtypes)
    }
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
        by_name[f"{module}._reconstruct"] = np.empty(0).__reduce__()[0]
        by_name[f"{module}.scalar"] = np.float64().__reduce__()[0]
    native = type(pathlib.Path())
    for module in ("pathlib", "pathlib._local"):
        for pure in (pathlib.PurePosixPath, pathlib.PureWindowsPath):
            by_name[f"{module}.{pure.__name__}"] = pure
            # Another system's concrete path cannot be made here, so it loads as a pure one.
            concrete = pure.__name__.removeprefix("Pure")
            by_name[f"{module}.{concrete}"] = native if issubclass(native, pure) else pure
    return frozenset((kind, name) for name, kind in by_name.items())
