"""An atomic ``torch.save``, and the package's one safe ``torch.load``."""

import argparse
import errno
import functools
import os
import pathlib
import pickle
import re
import sys
import threading
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch

from pyutils._core.atomic import (
    Replacement,
    atomic_write,
    errors_naming,
    make_directories,
    whole_copy,
)
from pyutils._core.memory import is_oom_error
from pyutils._core.paths import StrPath, as_path
from pyutils._core.stray_shards import refuse_foreign_shards

READ_SIZE = 1 << 20

_ZIP_MAGIC = b"PK\x03\x04"
_ZIP_DIRECTORY_FLAG = 0x10
# The number that starts torch's format from before version 1.6, as it is pickled.
_OLD_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_allow_list_lock = threading.RLock()


class DamagedCheckpointError(RuntimeError):
    """A checkpoint no longer holds the bytes that were written.

    Example:
        >>> open("cut.pth", "wb").close()
        >>> try:
        ...     pyutils.safe_torch_load("cut.pth")
        ... except pyutils.DamagedCheckpointError:
        ...     print("damaged")
        damaged
    """

    __module__ = "pyutils"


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
    import safetensors.torch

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
    Allow other classes with ``torch.serialization.add_safe_globals``.

    Args:
        path: A local file, with any suffix.

    Returns:
        What was saved.

    Raises:
        DamagedCheckpointError: The file fails its checksums, is cut short, or is something else.
        pickle.UnpicklingError: It holds a class that is not allowed.
        ValueError: It holds another rank's shard of a DTensor.

    Example:
        >>> torch.save({"epoch": 3}, "last.pth")
        >>> pyutils.safe_torch_load("last.pth")
        {'epoch': 3}
    """
    file = as_path(path, "path")
    contents = load(file)
    refuse_foreign_shards(contents, file)
    return contents


def load(path: StrPath, *, check_crcs: bool = True, mmap: bool = False) -> Any:
    """Do the work of `safe_torch_load`. Errors name the file."""
    try:
        return _load(path, check_crcs, mmap)
    except DamagedCheckpointError:
        if (copy := whole_copy(path)) is None:
            raise
    return _load(copy, check_crcs, mmap)


def _load(path: StrPath, check_crcs: bool, mmap: bool) -> Any:
    with _open_to_read(path) as file:
        head = file.read(64)
        is_zip = head.startswith(_ZIP_MAGIC)
        can_map = not re.search("[\ud800-\udfff]", os.fspath(path))  # torch maps by UTF-8 name.
        mmap &= can_map
        file.seek(0)
        try:
            # Such a file starts with the 64-bit length of a JSON object, which is far below 4 GiB.
            if head[4:9] == b"\0\0\0\0{":
                import safetensors.torch as safetensors

                return safetensors.load_file(path) if can_map else safetensors.load(file.read())
            checks = _checking_crcs(path, file) if is_zip and check_crcs else nullcontext()
            # `weights_only` is left to default to True, so that torch's override variable works.
            with checks, _wider_allow_list():
                return torch.load(path if mmap else file, map_location="cpu", mmap=mmap)
        except Exception as error:
            if not _is_the_files_fault(error):
                raise
            # The old format has no checksums, but an error at its very end means that it is cut.
            is_whole = is_zip or (_OLD_MAGIC in head and bool(file.read(1)))
            if isinstance(error, pickle.UnpicklingError) and is_whole:
                raise _refusal(path, error) from error
            cause = f"{type(error).__name__}: {_reason(error)}"
            if head.startswith(b"version https://git-lfs"):
                cause = "a Git LFS pointer: run `git lfs pull`"
            message = f"Cannot load {path}: it is damaged, cut short or not a checkpoint ({cause})"
            raise DamagedCheckpointError(message) from error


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
        self.raw = file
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


def why_refused(path: StrPath) -> str | None:
    """Return why `load` would refuse a file that ``torch.save`` wrote, or None if it would not."""
    with _open_to_read(path) as file:
        try:
            unusual = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        except pickle.UnpicklingError as error:
            return f"something that safe loading refuses ({error})."
    names = sorted(set(unusual) - {name for _, name in _plain_data_types()})
    return _advice(names) if names else None


@contextmanager
def _checking_crcs(path: StrPath, loading: _Reader) -> Iterator[None]:
    """Check the small records before a block, and the large tensors in a thread while it runs."""

    def check(records: Iterable[zipfile.ZipInfo]) -> None:
        for record in records:
            with archive.open(record) as contents:
                while has_crcs and contents.read(READ_SIZE):
                    pass

    with _open_to_read(path) as second, ThreadPoolExecutor(1) as pool:
        # A writer may have replaced the file since it was first opened.
        is_same = os.path.sameopenfile(second.raw.fileno(), loading.raw.fileno())
        archive = zipfile.ZipFile(second if is_same else loading)  # type: ignore[arg-type]
        # After set_crc32_options(False), torch writes 0 for every CRC.
        has_crcs = any(record.CRC for record in archive.filelist)
        first: list[zipfile.ZipInfo] = []
        later: list[zipfile.ZipInfo] = []
        for record in archive.filelist:
            # torch reads nothing from a record marked as a directory, and returns stale memory.
            if record.external_attr & _ZIP_DIRECTORY_FLAG and record.file_size:
                raise zipfile.BadZipFile(f"Bad attributes for file {record.filename!r}")
            is_large = "/data/" in record.filename and record.file_size > READ_SIZE // 8
            (later if is_large and is_same else first).append(record)
        check(first)
        loading.seek(0)
        shared, helper = iter(later), None
        with suppress(RuntimeError):  # If no thread can start, this one does all the work.
            helper = pool.submit(check, shared) if later else None
        try:
            yield
            check(shared)
        finally:
            later.clear()
        if helper is not None:
            helper.result()


def _is_the_files_fault(error: Exception) -> bool:
    if isinstance(error, OSError):
        # A damaged offset shows up as a seek to a negative position.
        return error.errno in (None, errno.EINVAL)
    return not (isinstance(error, (Warning, ImportError)) or is_oom_error(error))


def _reason(error: Exception) -> str:
    # torch wraps the unpickler's own reason in advice that does not apply here.
    return str((error.__suppress_context__ and error.__context__) or error)


def _refusal(path: StrPath, error: Exception) -> pickle.UnpicklingError:
    if refused := re.search(r"GLOBAL (\S+) (was not an allowed|whose module)", _reason(error)):
        return pickle.UnpicklingError(f"Cannot load {path}: it holds {_advice([refused[1]])}")
    return pickle.UnpicklingError(
        f"Cannot load {path}: torch's safe unpickler stopped with {_reason(error)!r}. If you trust "
        "the file, set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 to use the full unpickler."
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
