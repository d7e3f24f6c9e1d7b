"""Averages whose snapshots give an average of any length after training."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pyutils._core.checks import abbreviate, check_choice, check_int, check_number
from pyutils._core.paths import StrPath, as_path
from pyutils._core.ranks import exchange_device, gather_results, get_world_size, is_main_process
from pyutils._core.sharding import full_tensor, is_dtensor
from pyutils.ema import _snapshots
from pyutils.ema._format import AverageFormat
from pyutils.ema._profiles import check_width, exponent_of
from pyutils.ema._snapshots import Snapshot
from pyutils.ema._tracker import IncompatibleKeys, Tracker, holds
from pyutils.ops.ema import MAX_DECAYS, is_capturing

_STATE = ("sigma_rels", "shadows", "num_updates", "time", "averaged_time", "snapshots")


class PostHocEMA(Tracker):
    """Keeps a few averages of the trainable parameters, and writes them for `reconstruct_ema`.

    Args:
        model: Held weakly. It may be moved, cast or reloaded afterwards.
        directory: Where snapshots go. It serves one run.
        sigma_rels: The width of each average, as a share of the time trained so far.
        every: Average on every k-th update only.
        include: Averages only the names for which this returns true.
        snapshot_dtype: Of the stored averages: float32, float16 or float64.

    Example:
        >>> ema = pyutils.PostHocEMA(model := nn.Linear(2, 2), "snapshots")
        >>> ema.update()  # after each optimizer step
        >>> file = ema.snapshot()  # now and then
    """

    def __init__(
        self,
        model: nn.Module,
        directory: StrPath,
        *,
        sigma_rels: Iterable[float] = (0.05, 0.10),
        every: int = 1,
        include: Callable[[str], bool] | None = None,
        snapshot_dtype: torch.dtype = torch.float32,
    ) -> None:
        if not isinstance(sigma_rels, Iterable):
            raise TypeError(f"sigma_rels must be a sequence of widths, got {sigma_rels!r}")
        widths = tuple(check_width("each of sigma_rels", width) for width in sigma_rels)
        if not 1 <= len(set(widths)) == len(widths) <= MAX_DECAYS:
            raise ValueError(f"sigma_rels must be 1 to {MAX_DECAYS} distinct widths, got {widths}")
        if snapshot_dtype == torch.bfloat16:
            raise ValueError(
                "snapshot_dtype cannot be bfloat16: reconstruction takes differences between "
                "snapshots, which its 8 bits would lose. Use float16 or float32"
            )
        check_choice(
            "snapshot_dtype", snapshot_dtype, (torch.float32, torch.float16, torch.float64)
        )
        self.directory = as_path(directory, "directory").absolute()
        if self.directory.exists() and not self.directory.is_dir():
            raise NotADirectoryError(f"directory is a file: {self.directory}")
        self.sigma_rels = widths
        self.time = 0.0
        self._averaged_time = 0.0
        self._exponents = tuple(map(exponent_of, widths))
        self._every = check_int("every", every, 1)
        self._snapshot_dtype = snapshot_dtype
        # Those that lead up to the present averages. Any other is from a run that was abandoned.
        self._snapshots: list[tuple[float, int]] = []
        super().__init__(model, len(widths), include, "ignore", AverageFormat(None, None))

    def update(self, advance: float = 1) -> None:
        """Move the averages, and the clock by ``advance``, which must be equal on all ranks."""
        self._check_not_applied()
        if is_capturing():
            raise RuntimeError("a CUDA graph would repeat this update's decays: call it outside")
        time = self.time + check_number("advance", advance, 0)
        if (self.num_updates + 1) % self._every == 0 and time > self._averaged_time:
            kept = self._averaged_time / time
            self._average(tuple(kept ** (exponent + 1) for exponent in self._exponents))
            self._averaged_time = time
        self.time = time
        self.num_updates += 1

    @contextmanager
    def applied(self, sigma_rel: float) -> Iterator["PostHocEMA"]:
        """Put the average of this width, one of ``sigma_rels``, into the model for a block."""
        if sigma_rel not in self.sigma_rels:
            raise ValueError(
                f"sigma_rel must be one of {self.sigma_rels}, got {sigma_rel!r}; "
                "reconstruct_ema gives the others"
            )
        self._apply(self.sigma_rels.index(sigma_rel))
        try:
            yield self
        finally:
            self._restore()

    def snapshot(self) -> Path | None:
        """Write the averages atomically, and return the file, or None if nothing is averaged yet.

        Rank 0 writes. If the model is sharded, every rank must call this.
        """
        if not self._averaged_time:
            return None
        weights = self._aligned_weights()
        state = self._model_state(weights)
        averages, checksum = self._gather_averages()
        contents, untracked = self._gather_the_rest(state, weights)
        exchange: Callable[..., list[Any]] = lambda step: [step()]  # noqa: E731
        if sharded := [value for value in state.values() if is_dtensor(value)]:
            device = exchange_device(sharded)
            exchange = partial(gather_results, call="PostHocEMA.snapshot", device=device)
        checksums = exchange(lambda: checksum)
        spans_ranks = any(value.device_mesh.size() == get_world_size() for value in sharded)
        if len(set(checksums)) > 1 and not spans_ranks:
            raise RuntimeError(
                "snapshot() needs one whole model, but the ranks hold different ones"
            )
        new = Snapshot(self._averaged_time, checksums[0])
        history = [*(Snapshot(*old) for old in self._snapshots if old[0] < new.time), new]

        def write() -> None:
            if is_main_process():
                own = {"sigma_rels": list(self.sigma_rels), "averages": averages}
                _snapshots.add(self.directory, history, own | contents, untracked)

        exchange(write)
        self._snapshots = [(time, checksum) for time, checksum in history]
        return self.directory / new.name

    def state_dict(self) -> dict[str, Any]:
        """Like a module's state dict, this shares its tensors with the object."""
        shadows = zip(self.sigma_rels, self._shadows, strict=True)
        return {
            "sigma_rels": list(self.sigma_rels),
            "shadows": {repr(width): dict(shadow) for width, shadow in shadows},
            "num_updates": self.num_updates,
            "time": self.time,
            "averaged_time": self._averaged_time,
            "snapshots": [list(snapshot) for snapshot in self._snapshots],
        } | self._trained_entry()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copy in a saved state, as `EMA.load_state_dict` does. It changes no file."""
        if absent := [key for key in _STATE if key not in state]:
            raise ValueError(f"this is not a PostHocEMA's state: it has no {abbreviate(absent)}")
        if sorted(state["sigma_rels"]) != sorted(self.sigma_rels):
            widths = tuple(state["sigma_rels"])
            raise ValueError(f"the state has sigma_rels {widths}, not {self.sigma_rels}")
        num_updates = check_int("num_updates", state["num_updates"], 0)
        time = check_number("time", state["time"], 0)
        averaged_time = check_number("averaged_time", state["averaged_time"], 0, time)
        snapshots = [(time, checksum) for time, checksum in state["snapshots"]]
        shadows = [state["shadows"][repr(width)] for width in self.sigma_rels]
        on_disk = _snapshots.list_abandoned(self.directory) | _snapshots.list_snapshots(
            self.directory
        )
        result = self._load(shadows, state.get("trained"), strict)
        self.num_updates, self.time, self._averaged_time = num_updates, time, averaged_time
        # A loop may take a step's snapshot just after it has saved this state.
        late = [s for s in on_disk if s.time == averaged_time and s not in snapshots]
        self._snapshots = snapshots + [
            (s.time, s.checksum) for s in late if self._wrote(on_disk[s])
        ]
        return result

    def _gather_averages(self) -> tuple[list[dict[str, Tensor]], int]:
        """Return the averages as they are stored, on rank 0, and their checksum on every rank."""
        averages: list[dict[str, Tensor]] = [{} for _ in self._shadows]
        checksum = 0
        for stored, shadow in zip(averages, self._shadows, strict=True):
            for name, average in shadow.items():
                value = _narrow(name, full_tensor(average), self._snapshot_dtype).cpu()
                checksum = _snapshots.checksum(value, checksum)
                if is_main_process():
                    stored[name] = value
        return averages, checksum

    def _gather_the_rest(
        self, state: Mapping[str, Any], weights: Mapping[str, Tensor]
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return what else a snapshot holds, and the parameters that have no average."""
        tracked = {id(weight): name for name, weight in weights.items()}
        names = {id(p): name for name, p in self._tensors.parameters().items()} | tracked
        untracked: dict[str, Tensor] = {}
        parameters, others = {}, {}
        for key, value in state.items():
            if (name := names.get(id(value))) is None:
                others[key] = _to_rank_zero(value) if isinstance(value, Tensor) else value
                continue
            parameters[key] = [name, value.dtype]
            if id(value) not in tracked and name not in untracked:
                untracked[name] = _to_rank_zero(value)
        return {"keys": list(state), "parameters": parameters, "others": others}, untracked

    def _wrote(self, path: Path) -> bool:
        """Whether a snapshot holds these averages, by the largest, so that no rank reads it all."""
        contents, shadow = _snapshots.peek(path), self._shadows[0]
        if not shadow or self.sigma_rels[0] not in contents.get("sigma_rels", ()):
            return False
        name = max(shadow, key=lambda name: shadow[name].numel())
        stored = contents["averages"][contents["sigma_rels"].index(self.sigma_rels[0])].get(name)
        if stored is None or stored.shape != shadow[name].shape:
            return False
        return holds(shadow[name].to(stored.dtype), stored)


def _narrow(name: str, average: Tensor, dtype: torch.dtype) -> Tensor:
    if not average.is_floating_point():
        return average
    narrowed = average.to(dtype)
    if narrowed.itemsize < average.itemsize and (narrowed.isinf() != average.isinf()).any():
        raise ValueError(f"{name!r} overflows {dtype}: choose a wider snapshot_dtype")
    return narrowed


def _to_rank_zero(tensor: Tensor) -> Tensor:
    """Rank 0 gets the whole tensor on the CPU. The others only help to gather it."""
    tensor = full_tensor(tensor.detach())
    return tensor.to("cpu" if is_main_process() else "meta")
