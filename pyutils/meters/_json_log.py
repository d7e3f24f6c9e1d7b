"""A log of JSON lines that a resumed run continues as if it had never stopped."""

import json
import math
import os
import re
import shutil
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pyutils._core.atomic import errors_naming, make_directories, sync_file
from pyutils._core.nested import map_nested
from pyutils._core.paths import StrPath, as_path

_HALF_A_LINE = re.compile(rb"\{[ -~]*")


class JsonLog:
    """A sink that appends one line of strict JSON for each call.

    If a run's first line has the step and the keys of one line in the file, the run is repeating
    that step. That line and the later ones then move to ``<path>.abandoned``.

    Args:
        path: The file. Nothing changes on disk until a line is written.

    Example:
        >>> pyutils.JsonLog("log.jsonl")(1, {"loss": 0.5})
        >>> pyutils.JsonLog("log.jsonl")(1, {"loss": 0.25})
        >>> with open("log.jsonl") as file:
        ...     print(file.read(), end="")
        {"step": 1, "loss": 0.25}
    """

    _has_lines = False  # Whether this run has written any.
    _ends_whole = False

    def __init__(self, path: StrPath) -> None:
        self.path = as_path(path, "path").absolute()

    def __call__(self, step: int, values: Mapping[str, Any]) -> None:
        """Append ``step`` and ``values``. NaN and the infinities become null."""
        record = map_nested(_to_json, {"step": step, **values})
        if record["step"] != _to_json(step):
            raise ValueError("a value named 'step' would hide the step in the log: rename it")
        line = json.dumps(record, allow_nan=False).encode() + b"\n"
        with errors_naming(self.path):
            if not self._ends_whole:
                make_directories(self.path.parent)
                if self.path.is_file():
                    self._rewind(None if self._has_lines else _identity(json.loads(line)))
            self._ends_whole = False  # A write that fails may leave half a line.
            with open(self.path, "ab") as file:
                file.write(line)
        self._has_lines = self._ends_whole = True

    def state_dict(self) -> dict[str, Any]:
        """Make the lines as durable as the checkpoint that asks. The log needs no state."""
        if self._has_lines and self.path.is_file():
            with errors_naming(self.path), open(self.path, "ab") as file:
                sync_file(file)
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the next line for a run's first."""
        self._has_lines = self._ends_whole = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_has_lines": False, "_ends_whole": False}

    def _rewind(self, repeated: object) -> None:
        """Abandon the lines from the one that is ``repeated``, or else half a line at the end."""
        matches, start, end, line, is_log = [], 0, 0, b"\n", False
        with open(self.path, "rb") as file:
            for line in file:
                start, end = end, end + len(line)
                if (record := _parse(line)) is not None:
                    is_log = True
                    matches += [start] * (_identity(record) == repeated)
                elif not is_log and line.strip() and not _HALF_A_LINE.fullmatch(line):
                    raise ValueError(f"{self.path} is not a log: it starts with no UTF-8 JSON line")
            is_open = not line.endswith(b"\n")
            # Where steps recur, as when each epoch counts from 0, a match says nothing.
            if len(matches) == 1 or (is_open and _parse(line) is None):
                keep = file.seek(matches[0] if len(matches) == 1 else start)
                with open(f"{self.path}.abandoned", "ab") as abandoned:
                    shutil.copyfileobj(file, abandoned)
                    abandoned.write(b"\n" * is_open)
                    sync_file(abandoned)
                os.truncate(self.path, keep)
            elif is_open:
                with open(self.path, "ab") as log:
                    log.write(b"\n")


def _to_json(value: Any) -> Any:
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        return map_nested(_to_json, value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line.decode("utf-8-sig"))
    except ValueError:
        return None
    return record if isinstance(record, dict) else None


def _identity(record: dict[str, Any]) -> object:
    return record.get("step"), record.keys()
