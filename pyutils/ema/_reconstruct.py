"""Mixes a post-hoc EMA's snapshots into an average of any width."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyutils._core.checks import check_number
from pyutils._core.paths import StrPath, as_path
from pyutils._core.warnings import warn
from pyutils.ema import _snapshots
from pyutils.ema._model_tensors import some
from pyutils.ema._profiles import Profile, check_width, exponent_of, fit
from pyutils.ema._snapshots import Snapshot

LARGEST_QUIET_ERROR = 0.1
# An average's rounding over its distance from the weights, taken as a twentieth of their size.
# Unless it is stored in float16, the rounding of its many updates is the larger part.
_NOISE, _FLOAT16_NOISE = 1e-5, 4e-3


class Reconstruction(NamedTuple):
    weights: dict[str, Any]
    error: float


def reconstruct_ema(
    directory: StrPath, sigma_rel: float, *, time: float | None = None
) -> Reconstruction:
    """Return the average of width ``sigma_rel`` at ``time``, from a `PostHocEMA`'s snapshots.

    ``weights`` is the bare model's state dict, on the CPU. ``error`` is the relative distance of
    the profile that the snapshots can make from the one asked for. ``time`` defaults to the last.
    """
    return reconstruct(as_path(directory, "directory"), sigma_rel, time, iter)


def reconstruct(
    directory: Path,
    sigma_rel: float,
    time: float | None,
    progress: Callable[[Sequence[Snapshot]], Iterable[Snapshot]],
) -> Reconstruction:
    sigma_rel = check_width("sigma_rel", sigma_rel)
    snapshots = _list_one_history(directory)
    last = snapshots[-1].time
    time = last if time is None else check_number("time", time, 0, last, exclude=0)
    anchor = next((s for s in reversed(snapshots) if s.time <= time), snapshots[0])
    contents = _snapshots.read(directory / anchor.name)
    widths = contents["sigma_rels"]

    exponents = [exponent_of(width) for width in widths]
    stored = [Profile(snapshot.time, exponent) for snapshot in snapshots for exponent in exponents]
    is_coarse = any(value.dtype == torch.float16 for value in contents["averages"][0].values())
    noise = _FLOAT16_NOISE if is_coarse else _NOISE
    shares, error = fit(stored, Profile(time, exponent_of(sigma_rel)), noise)
    if error > LARGEST_QUIET_ERROR:
        warn(
            f"The snapshots in {directory} cannot give the width {sigma_rel:g} at time {time:g}: "
            f"the error is {error:.2f}. Choose a width nearer to {tuple(widths)}, or take "
            "snapshots more often",
        )

    untracked = _read_untracked(directory, contents["untracked"])
    mix = _Mix(contents.pop("averages")[0], untracked)
    share_of = dict(zip(((s, width) for s in snapshots for width in widths), shares, strict=True))
    for snapshot in progress(snapshots):
        mix.add(directory / snapshot.name, {width: share_of[snapshot, width] for width in widths})

    values, cast = untracked | mix.finish(), {}
    for name, dtype in contents["parameters"].values():
        if name not in cast:  # The names of a tied weight share a tensor.
            cast[name] = values.pop(name).to(dtype)
    state = contents["others"] | {k: cast[name] for k, (name, _) in contents["parameters"].items()}
    return Reconstruction({key: state[key] for key in contents["keys"]}, error)


class _Mix:
    """A weighted mean, summed as differences from one of its terms.

    Those are small, so they lose little to rounding, and constants and infinities stay exact.
    """

    def __init__(self, anchor: Mapping[str, Tensor], untracked: Mapping[str, Tensor]) -> None:
        self._anchor = anchor
        self._sums = {
            name: torch.zeros_like(value, dtype=torch.promote_types(value.dtype, torch.float32))
            for name, value in anchor.items()
        }
        self._untracked = untracked
        # The shares of the snapshots from before a parameter was averaged.
        self._owed = dict.fromkeys(anchor, 0.0)

    def add(self, path: Path, shares: Mapping[float, float]) -> None:
        contents = _snapshots.read(path)
        if sorted(contents["sigma_rels"]) != sorted(shares):
            raise ValueError(f"{path} has the widths {contents['sigma_rels']}, unlike the others")
        for width, averages in zip(contents["sigma_rels"], contents["averages"], strict=True):
            for name in self._anchor:
                if name not in averages:
                    self._owed[name] += shares[width]
                    continue
                if owed := self._owed[name]:
                    self._add(name, self._untracked.get(name, averages[name]), owed, path)
                    self._owed[name] = 0.0
                self._add(name, averages[name], shares[width], path)

    def finish(self) -> dict[str, Tensor]:
        return {name: total.add_(self._anchor[name]) for name, total in self._sums.items()}

    def _add(self, name: str, value: Tensor, share: float, path: Path) -> None:
        anchor, total = self._anchor[name], self._sums[name]
        if value.shape != anchor.shape:
            raise ValueError(f"{name!r} has another shape in {path} than in the other snapshots")
        difference = (value.to(total.dtype) - anchor).masked_fill_(value == anchor, 0)
        if not difference.isfinite().all():
            culprit = path if not value.isfinite().all() else "a later snapshot"
            raise ValueError(
                f"{name!r} is not finite in {culprit}. If the run diverged, move the snapshots "
                "from then on out of the directory"
            )
        total.add_(difference, alpha=share)


def _list_one_history(directory: Path) -> list[Snapshot]:
    snapshots = _snapshots.list_snapshots(directory)
    if not snapshots:
        raise FileNotFoundError(f"{directory} holds no snapshots of a PostHocEMA")
    if len({snapshot.time for snapshot in snapshots}) < len(snapshots):
        raise ValueError(f"{directory} holds two snapshots of one time, so it mixes two runs")
    return snapshots


def _read_untracked(directory: Path, checksums: Sequence[Mapping[str, int]]) -> dict[str, Tensor]:
    """The parameters with no average. ``checksums`` are those that a snapshot saw in each file."""
    tensors: dict[str, Tensor] = {}
    for name, expected in zip(_snapshots.UNTRACKED_FILES, checksums, strict=True):
        if not (expected or (directory / name).exists()):
            continue
        file = _snapshots.read(directory / name)
        if absent := [key for key in expected if key not in file["tensors"]]:
            raise ValueError(f"{directory / name} lacks {some(absent)}: it is another run's")
        if changed := [key for key in expected if file["checksums"][key] != expected[key]]:
            warn(
                f"{some(changed)} changed after that time. Parameters with no average are stored "
                "once, so the result has their latest values",
            )
        tensors |= {k: v for k, v in file["tensors"].items() if k in expected or k not in tensors}
    return tensors
