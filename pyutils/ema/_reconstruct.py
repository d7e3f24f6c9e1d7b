"""Mixes a post-hoc EMA's snapshots into an average of any width."""

import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyutils._core.checks import check_number
from pyutils._core.paths import StrPath, as_path
from pyutils.ema import _snapshots
from pyutils.ema._profiles import check_width, fit

MAX_ERROR = 0.1
# An average's rounding over its distance from the weights, taken as a twentieth of their size.
# Unless it is stored in float16, the rounding of its many updates is the larger part.
_NOISE, _FLOAT16_NOISE = 1e-5, 4e-3


class Reconstruction(NamedTuple):
    weights: dict[str, Any]
    error: float


def reconstruct_ema(
    directory: StrPath, sigma_rel: float, *, time: float | None = None, max_error: float = MAX_ERROR
) -> Reconstruction:
    """Make the average of any width from a `PostHocEMA`'s snapshots, one in memory at a time.

    Args:
        directory: That of the snapshots.
        sigma_rel: The width, as a share of ``time``, up to ``12 ** -0.5``.
        time: By default the last snapshot's.
        max_error: Raises `ValueError` if ``error`` would be larger.

    Returns:
        ``weights``, the bare model's state dict on the CPU, and ``error``, the relative distance
        of the weighting that the snapshots can make from the one asked for.

    Example:
        >>> ema = pyutils.PostHocEMA(model := nn.Linear(2, 2), "snapshots")
        >>> for _ in range(20):
        ...     ema.update()
        ...     file = ema.snapshot()
        >>> weights, error = pyutils.reconstruct_ema("snapshots", 0.15)
    """
    return reconstruct(as_path(directory, "directory"), sigma_rel, time, max_error, iter)


def reconstruct(
    directory: Path,
    sigma_rel: float,
    time: float | None,
    max_error: float,
    progress: Callable[[Sequence[Path]], Iterable[Path]],
) -> Reconstruction:
    sigma_rel = check_width("sigma_rel", sigma_rel)
    if not (snapshots := _snapshots.list_snapshots(directory)):
        raise FileNotFoundError(f"{directory} holds no snapshots of a PostHocEMA")
    times, paths = [snapshot.time for snapshot in snapshots], list(snapshots.values())
    if len(set(times)) < len(times):
        raise ValueError(f"{directory} holds two snapshots of one time, so it mixes two runs")
    time = times[-1] if time is None else check_number("time", time, 0, times[-1], exclude=0)
    contents = _snapshots.read(paths[max(0, bisect.bisect(times, time) - 1)])
    widths = contents["sigma_rels"]

    is_coarse = any(value.dtype == torch.float16 for value in contents["averages"][0].values())
    shares, error = fit(times, widths, time, sigma_rel, _FLOAT16_NOISE if is_coarse else _NOISE)
    if not error <= check_number("max_error", max_error, 0):
        raise ValueError(
            f"The snapshots in {directory} cannot give the width {sigma_rel:g} at time {time:g}: "
            f"the error is {error:.2f}. Choose a width nearer to {tuple(widths)} and the time of a "
            "snapshot, or raise max_error"
        )

    untracked = _snapshots.read_untracked(directory, contents["untracked"])
    mix = _Mix(contents.pop("averages")[0])
    for path, own in zip(progress(paths), shares, strict=True):
        mix.add(path, dict(zip(widths, own, strict=True)))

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

    def __init__(self, anchor: Mapping[str, Tensor]) -> None:
        self._anchor = anchor
        self._sums = {
            name: torch.zeros_like(value, dtype=torch.promote_types(value.dtype, torch.float32))
            for name, value in anchor.items()
        }
        self._untracked: _snapshots.Untracked = {}  # as of the previous snapshot
        # The shares of the snapshots from before a parameter was averaged.
        self._owed = dict.fromkeys(anchor, 0.0)

    def add(self, path: Path, shares: Mapping[float, float]) -> None:
        contents = _snapshots.read(path)
        if sorted(contents["sigma_rels"]) != sorted(shares):
            raise ValueError(f"{path} has the widths {contents['sigma_rels']}, unlike the others")
        joined = self._anchor.keys() & self._untracked.keys() & contents["averages"][0].keys()
        before = _snapshots.read_untracked(path.parent, {n: self._untracked[n] for n in joined})
        self._untracked = contents["untracked"]
        for width, averages in zip(contents["sigma_rels"], contents["averages"], strict=True):
            for name in self._anchor:
                if name not in averages:
                    self._owed[name] += shares[width]
                    continue
                if owed := self._owed[name]:
                    self._add(name, before.get(name, averages[name]), owed, path)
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
