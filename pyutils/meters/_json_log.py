"""A log of JSON lines that a resumed run continues as if it had never stopped."""

import json
import math
import os
import re
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pyutils._core.atomic import errors_naming, make_directories, sync_file
from pyutils._core.nested import map_nested
from pyutils._core.paths import StrPath, as_path
from pyutils._core.warnings import warn

# So much of the log's end identifies it.
_TAIL_BYTES = 4096
_HALF_A_LINE = re.compile(rb"\{[ -~]*")


class JsonLog:
    """A sink that appends one line of strict JSON to ``path`` for each call.

    The first line after `load_state_dict` takes the place of those written since that state. The
    first line of a run that starts over takes the place of all. Either way the old lines move to
    ``<path>.abandoned``. Until a line is written, no file changes.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = as_path(path, "path").absolute()
        self._abandoned = self.path.with_name(f"{self.path.name}.abandoned")
        self._has_written = False  # Whether this run has, before or after a restart.
        self._is_prepared = False
        self._restored: dict[str, Any] | None = None

    def __call__(self, step: int, values: Mapping[str, Any]) -> None:
        """Append ``step`` and ``values``. NaN and the infinities become null."""
        record = map_nested(_plain, {"step": step, **values})
        if record["step"] != _plain(step):
            raise ValueError("a value named 'step' would hide the step in the log: rename it")
        line = json.dumps(record, allow_nan=False).encode() + b"\n"
        with errors_naming(self.path):
            if not self._is_prepared:
                self._prepare(json.loads(line))
            self._is_prepared = False  # A write that fails may leave half a line.
            with open(self.path, "ab") as file:
                file.write(line)
        self._is_prepared = True

    def state_dict(self) -> dict[str, Any]:
        """Return how far the log has got, after making it durable."""
        if self._restored is not None:
            return dict(self._restored)
        size = self._size()
        if size and self._is_prepared:
            with errors_naming(self.path), open(self.path, "ab") as file:
                sync_file(file)
        return {"size": size, "crc32": self._crc32(size), "has_written": self._has_written}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from ``state`` at the next call."""
        self._restored = {key: state[key] for key in ("size", "crc32", "has_written")}
        self._has_written, self._is_prepared = state["has_written"], False

    def _prepare(self, record: dict[str, Any]) -> None:
        """Leave in the file only whole lines that belong before ``record``."""
        make_directories(self.path.parent)
        restored, contents = self._restored, self.path.read_bytes() if self._size() else b""
        first = _parse(contents.lstrip().partition(b"\n")[0])
        if first is None and contents.strip() and not _HALF_A_LINE.fullmatch(contents):
            raise ValueError(f"{self.path} is not a log: its first line is no UTF-8 JSON object")

        keep = len(contents)
        if restored is not None:
            if restored["size"] <= keep and restored["crc32"] == self._crc32(restored["size"]):
                keep = restored["size"]
                # A run that resumes after a kill writes the first of the later lines again.
                later = _parse(contents[keep:].lstrip().partition(b"\n")[0])
                if later is not None and not _repeats(later, record):
                    message = f"The lines of {self.path} after the restored state move to"
                    warn(f"{message} {self._abandoned}")
            else:
                message = f"{self.path} is not the log that was saved, so it is only appended to"
                warn(message)
        # A run that is killed before its first checkpoint has no state to restore.
        if keep and not self._has_written and _repeats(first, record):
            keep = 0
            message = f"The run starts over, so the lines of {self.path} move to {self._abandoned}"
            warn(message)
        last_line = contents.rfind(b"\n", 0, keep) + 1
        if _parse(contents[last_line:keep]) is None:
            keep = last_line

        if dropped := contents[keep:]:
            with open(self._abandoned, "ab") as file:
                file.write(dropped.removesuffix(b"\n") + b"\n")
                sync_file(file)
            os.truncate(self.path, keep)
        if keep > last_line:
            with open(self.path, "ab") as file:
                file.write(b"\n")
        self._restored, self._has_written = None, True

    def _size(self) -> int:
        return self.path.stat().st_size if self.path.is_file() else 0

    def _crc32(self, size: int) -> int:
        if not size:
            return 0
        with errors_naming(self.path), open(self.path, "rb") as file:
            start = file.seek(max(size - _TAIL_BYTES, 0))
            return zlib.crc32(file.read(size - start))


def _plain(value: Any) -> Any:
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        return map_nested(_plain, value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line.decode("utf-8-sig"))
    except ValueError:
        return None
    return record if isinstance(record, dict) else None


def _repeats(first: dict[str, Any] | None, record: dict[str, Any]) -> bool:
    """Return whether ``record`` has the step and the names that the log began with."""
    return first is not None and first.keys() == record.keys() and first["step"] == record["step"]
