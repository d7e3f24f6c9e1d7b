"""Getting a model's weights out of checkpoints, in one process and with no model."""

import functools
import pickle
from collections import OrderedDict
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from pyutils._core.checks import check_choice, check_int
from pyutils._core.paths import StrPath, as_path
from pyutils._core.serialization import DamagedCheckpointError, write_weights
from pyutils._core.torch_compat import LAYER_VERSIONS
from pyutils._core.warnings import warn
from pyutils._core.wrappers import match_names, strip_inner_wrappers
from pyutils.checkpoint._catalog import Best, Entry, candidates, list_directory
from pyutils.checkpoint._manifest import MANIFEST, Manifest
from pyutils.checkpoint._ranks import Ranks, check_has, load_rank_file
from pyutils.checkpoint._reading import check_which, read_first_sound, verify
from pyutils.checkpoint._tree import is_dense, replace_leaves, snapshot, tied_names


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
    """Return a state dict that loads strictly into the bare model, whatever world size saved it.

    Args:
        directory: A `Checkpointer`'s directory, or one checkpoint.
        path: Where to write the result too: as safetensors if it ends so, else by ``torch.save``.
        name: The model's name among the saved objects.
        step: As in `Checkpointer.restore`.
        ema: The name of a saved EMA, whose averages replace the weights.
        average: Take the mean of this many checkpoints: the chosen one and those before it.
        best: Whether ``step="best"`` means the lowest metric or the highest. By default, what
            the run's `Checkpointer` was given.
    """
    folder = as_path(directory, "directory")
    target = None if path is None else as_path(path, "path")
    which, count = check_which(step), check_int("average", average, 1)
    check_choice("best", best, (None, "min", "max"))

    if (folder / MANIFEST).exists():
        if which is not None or count > 1:
            raise ValueError(f"{folder} is one checkpoint; step and average need the one above it")
        verify(folder, Ranks())
        weights = snapshot(_read_weights(load_rank_file(folder, 0, mmap=True), folder, name, ema))
    else:
        if best is None:
            best = _recorded_direction(folder) if which == "best" else "min"
        find = functools.partial(candidates, folder, which, best)
        mean = _Mean(name, ema, count)
        for taken in range(count):
            if (last := read_first_sound(folder, Ranks(), find, mean.add)) is None:
                if not taken:
                    raise FileNotFoundError(f"{folder} has no checkpoints")
                raise ValueError(f"average={count}, but {folder} has only {taken} up to that step")
            find = functools.partial(_predecessors, folder, last, mean.abandoned)
        weights = mean.result()
    if target is not None:
        write_weights(weights, target)
    return weights


def _recorded_direction(directory: Path) -> Best:
    for entry in list_directory(directory).finished:
        # Whatever is wrong with it is reported if its turn comes.
        with suppress(DamagedCheckpointError, FileNotFoundError, pickle.UnpicklingError):
            if best := load_rank_file(directory / entry.name, 0, mmap=True).get("best"):
                return best
            break
    if candidates(directory, "best", "min")[0] != candidates(directory, "best", "max")[0]:
        message = f"{directory} does not record which metric is best, so the lowest is taken"
        warn(f"{message}. Pass best='min' or best='max'.")
    return "min"


def _predecessors(directory: Path, path: Path, abandoned: Collection[str]) -> list[Entry]:
    """Return the checkpoints that led to ``path`` and are of a lower step, newest first."""
    _, serial, _, step = path.name.split("-")
    entries = [entry for entry in list_directory(directory).finished if entry.name not in abandoned]
    return [entry for entry in entries if entry.serial < int(serial) and entry.step < int(step)]


class _Mean:
    """A running sum in double precision. What cannot be averaged comes from the first added."""

    def __init__(self, name: str, ema: str | None, count: int) -> None:
        self._name, self._ema, self._count = name, ema, count
        self._first: dict[str, Any] | None = None
        self._sums: dict[str, Tensor] = {}
        self.abandoned: set[str] = set()

    def add(self, path: Path, _: Manifest) -> Path:
        contents = load_rank_file(path, 0, mmap=True)
        weights = _read_weights(contents, path, self._name, self._ema)
        self.abandoned.update(contents.get("abandoned", ()))
        if self._first is None:
            self._first = snapshot(weights)
            if self._count > 1:
                repeats = {name for names in tied_names(weights) for name in names[1:]}
                for name, value in weights.items():
                    if _can_average(value) and name not in repeats:
                        wide = torch.complex128 if value.is_complex() else torch.float64
                        self._sums[name] = value.to(wide, copy=True)
            return path
        for name in sorted(self._first.keys() | weights.keys()):
            is_in_both = name in weights and name in self._first
            total = self._sums.get(name)
            if not is_in_both or (total is not None and weights[name].shape != total.shape):
                raise ValueError(f"{name!r} has another shape in {path}, or is not in both")
        for name, total in self._sums.items():
            total += weights[name].to(total.dtype)
        return path

    def result(self) -> dict[str, Any]:
        assert self._first is not None
        for name, total in self._sums.items():
            self._first[name].copy_(total.div_(self._count))
        return self._first


def _can_average(value: Any) -> bool:
    return is_dense(value) and (value.is_floating_point() or value.is_complex())


def _read_weights(
    contents: Mapping[str, Any], directory: Path, name: str, ema: str | None
) -> dict[str, Any]:
    """Return weights that may be mapped from the file, so the optimizer's are never read."""
    names = [name] if ema is None else [name, ema]
    check_has(contents, names, directory)
    states = {key: contents["objects"][key] for key in names}
    if keys := {key: path for key, path in contents["sharded"].items() if path[0] in names}:
        from pyutils.checkpoint._sharded import Layouts, read_shards

        states = replace_leaves(states, read_shards(keys, directory, Layouts({}, {})))

    weights = states[name]
    if not isinstance(weights, dict) or {"shadow", "shadows", "param_groups"} & {
        key for key, value in weights.items() if not isinstance(value, Tensor)
    }:
        raise ValueError(f"name={name!r} is not a model in {directory}; an EMA's name goes in ema")
    ties = contents.get("ties", {}).get(name) or tied_names(weights)
    for first, *others in ties:
        weights.update(dict.fromkeys(others, weights[first]))
    if ema is not None:
        source = f"ema={ema!r} in {directory}"
        averages = _averages(states[ema], weights, source)
        _refuse_submodule(averages, weights, contents.get("frozen", {}).get(name, ()), source)
        if keys and "ties" not in contents:
            ties = _equal_weights(weights, averages)
        for group in ties:
            if tracked := [key for key in group if key in averages]:
                averages.update(dict.fromkeys(group, averages[tracked[0]]))
        weights.update(averages)
    return _with_bare_names(weights)


def _averages(state: Any, weights: Mapping[str, Any], source: str) -> dict[str, Tensor]:
    """Return an EMA's averages under the model's names, in the model's dtypes."""
    if isinstance(state, Mapping) and "shadows" in state:
        raise ValueError(f"{source} is a PostHocEMA: give its snapshots to reconstruct_ema")
    # timm's and torch's averages are copies of the model.
    shadow = state.get("shadow", state) if isinstance(state, Mapping) else {}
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


def _with_bare_names(weights: Mapping[str, Any]) -> dict[str, Any]:
    bare = OrderedDict((strip_inner_wrappers(name), value) for name, value in weights.items())
    if (versions := getattr(weights, LAYER_VERSIONS, None)) is not None:
        # A wrapper comes before the layer inside it, which so overwrites it.
        setattr(bare, LAYER_VERSIONS, {strip_inner_wrappers(k): v for k, v in versions.items()})
    return bare
