"""Taking weights out of checkpoints, in one process and with no model."""

import functools
from collections import OrderedDict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from pyutils._core.checks import check_choice, check_int
from pyutils._core.paths import StrPath, as_path
from pyutils._core.ranks import Ranks
from pyutils._core.serialization import DamagedCheckpointError, write_weights
from pyutils._core.torch_compat import LAYER_VERSIONS
from pyutils._core.wrappers import match_names, strip_inner_wrappers
from pyutils.checkpoint import _catalog
from pyutils.checkpoint._catalog import Entry
from pyutils.checkpoint._format import NewerFormatError, Reader, Record, verify
from pyutils.checkpoint._tensors import as_bytes, is_dense, snapshot, tied_names
from pyutils.ema import read_average


def export_weights(
    directory: StrPath,
    path: StrPath | None = None,
    *,
    name: str = "model",
    step: int | Literal["best"] | None = None,
    ema: str | None = None,
    average: int = 1,
    best: Literal["min", "max"] | None = None,
) -> dict[str, Any]:
    """Take a model's weights out of checkpoints, whatever world size saved them.

    Args:
        directory: A `Checkpointer`'s directory, or one checkpoint.
        path: Where to write the result too: as safetensors if it ends so, else by ``torch.save``.
        name: The model's name among the saved objects.
        step: As in `Checkpointer.restore`.
        ema: The name of a saved EMA, whose averages replace the weights.
        average: Take the mean of this many checkpoints: the chosen one and those before it.
            Their steps are printed.
        best: Whether ``step="best"`` means the lowest metric or the highest. By default, what
            the directory records.

    Returns:
        A state dict that loads strictly into the bare model, less what ``frozen=False`` left out.

    Example:
        >>> pyutils.Checkpointer("run", {"model": torch.nn.Linear(2, 1)}).save(100)
        >>> list(pyutils.export_weights("run", "weights.pt"))
        ['weight', 'bias']
    """
    folder = as_path(directory, "directory")
    target = None if path is None else as_path(path, "path")
    which, count = _catalog.check_which(step), check_int("average", average, 1)
    check_choice("best", best, (None, "min", "max"))

    if _catalog.is_checkpoint(folder):
        if which is not None or count > 1:
            raise ValueError(f"{folder} is one checkpoint; step and average need the one above it")
        weights = snapshot(_read_model(Reader(folder, verify(folder, Ranks()), Ranks()), name, ema))
    else:
        find = functools.partial(_catalog.candidates, folder, which, {"best": best} if best else {})
        mean = _Mean(name, ema, count)
        if _catalog.read_first_sound(find, mean.add, Ranks()) is None:
            raise FileNotFoundError(f"{folder} has no checkpoints")
        for taken in range(1, count):
            if _catalog.read_first_sound(mean.earlier, mean.add, Ranks()) is None:
                raise ValueError(f"average={count}, but {folder} has only {taken} up to that step")
        weights = mean.result()
        if count > 1:
            print("Averaged steps", ", ".join(str(entry.step) for entry in reversed(mean.entries)))
    if target is not None:
        write_weights(weights, target)
    return weights


class _Mean:
    """A running sum in double precision. What cannot be averaged comes from the first added."""

    def __init__(self, name: str, ema: str | None, count: int) -> None:
        self._name, self._ema, self._count = name, ema, count
        self._first: dict[str, Any] = {}
        self._sums: dict[str, Tensor] = {}
        self._abandoned: set[str] = set()
        self.entries: list[Entry] = []

    def earlier(self) -> list[Entry]:
        """Return the checkpoints that led to the last one added, newest first."""
        last = self.entries[-1]
        found = _catalog.read_manifests(last.path.parent, DamagedCheckpointError, NewerFormatError)
        return [
            entry
            for entry, manifest in found.items()
            if entry < last and entry.step < last.step and entry.path.name not in self._abandoned
            if manifest is None or manifest.run == self._run
        ]

    def add(self, entry: Entry, saved: Reader) -> Entry:
        weights = _read_model(saved, self._name, self._ema)
        if not self.entries:
            self._first, self._run = snapshot(weights), saved.manifest.run
            repeats = {name for names in tied_names(weights) for name in names[1:]}
            for name, value in weights.items() if self._count > 1 else ():
                is_real = is_dense(value) and (value.is_floating_point() or value.is_complex())
                if is_real and name not in repeats:
                    wide = torch.complex128 if value.is_complex() else torch.float64
                    self._sums[name] = value.to(wide, copy=True)
        else:
            for name in sorted(self._first.keys() | weights.keys()):
                is_in_both, total = name in weights and name in self._first, self._sums.get(name)
                if not is_in_both or (total is not None and weights[name].shape != total.shape):
                    raise ValueError(
                        f"{name!r} has another shape in {saved.path}, or is not in both"
                    )
            for name, total in self._sums.items():
                total += weights[name].to(total.dtype)
        self._abandoned.update(saved.records[0].abandoned)
        self.entries.append(entry)
        return entry

    def result(self) -> dict[str, Any]:
        for name, total in self._sums.items():
            self._first[name].copy_(total.div_(self._count))
        return self._first


def _read_model(saved: Reader, name: str, ema: str | None) -> dict[str, Any]:
    """Join the pipeline stages. Weights may be mapped, so the optimizer's state is never read."""
    stages: list[Record] = []
    for record in [r for r in saved.records if name in r.objects] or saved.records[:1]:
        record.require([name] if ema is None else [name, ema], saved.path)
        state = record.objects[name]
        if not isinstance(state, dict) or {"shadow", "shadows", "param_groups"} & {
            key for key, value in state.items() if not isinstance(value, Tensor)
        }:
            raise ValueError(f"{name!r} is not a model in {saved.path}; an EMA's name goes in ema")
        if not any(_is_replica(record, stage, name) for stage in stages):
            stages.append(record)
    joined: dict[str, Any] = OrderedDict()
    versions: dict[str, Any] = {}
    for stage in stages:
        weights = _read_stage(stage, saved.path, name, ema)
        for key, value in weights.items():
            first = joined.setdefault(strip_inner_wrappers(key), value)
            if _differ(first, value, key, stage, name):
                raise ValueError(
                    f"The ranks of {saved.path} hold different weights called {key!r}. To export "
                    "pipeline stages, let their layers keep the names of the whole model."
                )
        # A wrapper comes before the layer inside it, which so overwrites it.
        for key, version in getattr(weights, LAYER_VERSIONS, {}).items():
            versions[strip_inner_wrappers(key)] = version
    if versions:
        setattr(joined, LAYER_VERSIONS, versions)
    return joined


def _is_replica(record: Record, other: Record, name: str) -> bool:
    own, theirs = record.objects[name], other.objects[name]
    return (
        own.keys() == theirs.keys()
        and all(key in other.sharded for key, path in record.sharded.items() if path[0] == name)
        and not any(_differ(own[key], theirs[key], key, record, name) for key in own)
    )


def _differ(first: Any, second: Any, key: str, record: Record, name: str) -> bool:
    """Return whether two ranks' values are two parameters. Replicas may differ in buffers."""
    if first is second or not (is_dense(first) and is_dense(second)):
        return False
    is_buffer = key in record.buffers[name] if name in record.buffers else first.ndim < 2
    return not is_buffer and not torch.equal(as_bytes(first), as_bytes(second))


def _read_stage(record: Record, directory: Path, name: str, ema: str | None) -> dict[str, Any]:
    states = {key: record.objects[key] for key in (name, ema) if key is not None}
    if is_sharded := any(path[0] in states for path in record.sharded.values()):
        from pyutils.checkpoint._sharded import read_sharded

        states = read_sharded(states, record.sharded, directory, {})
    weights = states[name]
    ties = [group for group in record.ties.get(name) or tied_names(weights) if group[0] in weights]
    for first, *others in ties:
        weights.update(dict.fromkeys(others, weights[first]))
    if ema is not None:
        source = f"ema={ema!r} in {directory}"
        averages = _averages(states[ema], weights, source)
        _refuse_submodule(averages, weights, record.frozen.get(name, ()), source)
        if is_sharded and name not in record.ties:
            ties = _equal_weights(weights, averages)
        for group in ties:
            if tracked := [key for key in group if key in averages]:
                averages.update(dict.fromkeys(group, averages[tracked[0]]))
        weights.update(averages)
    return weights


def _averages(state: Any, weights: Mapping[str, Any], source: str) -> dict[str, Tensor]:
    """Return an EMA's averages under the model's names, in the model's dtypes."""
    has_names = isinstance(state, Mapping) and "shadow_params" not in state
    shadow = read_average(state).weights if has_names else {}
    matches = match_names([key for key in shadow if isinstance(key, str)], weights)
    pairs = {name: (shadow[found], weights[name]) for name, found in matches.items()}
    pairs = {name: pair for name, pair in pairs.items() if isinstance(pair[0], Tensor)}
    if not pairs or any(average.shape != weight.shape for average, weight in pairs.values()):
        raise ValueError(f"{source} is not an average of this model")
    return {name: average.to(weight.dtype) for name, (average, weight) in pairs.items()}


def _refuse_submodule(
    averages: Mapping[str, Tensor],
    weights: Mapping[str, Any],
    left_out: Collection[str],
    source: str,
) -> None:
    """Raise if the averages fit a submodule too, since names alone cannot then place them."""
    shapes = {
        strip_inner_wrappers(k): getattr(weights.get(k), "shape", None)
        for k in (*weights, *left_out)
    }
    wanted = {strip_inner_wrappers(name): average.shape for name, average in averages.items()}
    first = next(iter(wanted))
    for prefix in (name.removesuffix(first) for name in shapes if name.endswith(f".{first}")):
        if all(shapes.get(prefix + name, False) in (shape, None) for name, shape in wanted.items()):
            raise ValueError(
                f"{source} may be an average of the submodule {prefix[:-1]!r}, not of the whole "
                "model. Restore it, and take the weights from the EMA itself."
            )


def _equal_weights(weights: Mapping[str, Any], tracked: Mapping[str, Any]) -> list[list[str]]:
    """Find ties by equal values, in sharded checkpoints from before ties were recorded."""
    ties = []
    for name, value in weights.items():
        if name in tracked or not is_dense(value):
            continue
        # A constant vector, such as a fresh bias or running mean, equals others by chance.
        if value.ndim > 1 or (value != value.flatten()[:1]).any():
            equal = (
                key
                for key in tracked
                if weights[key].dtype == value.dtype and torch.equal(weights[key], value)
            )
            if (first := next(equal, None)) is not None:
                ties.append([first, name])
    return ties
