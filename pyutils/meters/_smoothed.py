"""Statistics over a sliding window, beside the mean of everything seen."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed

from pyutils._core.checks import check_int
from pyutils._core.ranks import Group, gather_results, get_rank, get_world_size
from pyutils._core.types import FloatOrTensor
from pyutils.meters._scalars import add, as_scalar, read, snapshot, to_double, weigh


class SmoothedValue:
    """Tracks the last ``window_size`` values, and the weighted mean of all.

    Every statistic is a Python number, and NaN while there is nothing to compute it from.
    A device tensor is copied on its device, and read only when a statistic is asked for.

    Args:
        window_size: How many values ``median``, ``avg`` and ``max`` cover. None keeps them all.
        fmt: The format for ``str``, whose fields are the names of the five statistics.

    Example:
        >>> meter = pyutils.SmoothedValue(window_size=2, fmt="{max} {global_avg}")
        >>> for value in (9, 1, 2):
        ...     meter.update(value)
        >>> str(meter)
        '2 4.0'
    """

    # The ranks that the sums were pooled over, unless that was all of them.
    _pooled_over: list[int] | None = None

    def __init__(self, window_size: int | None = 20, fmt: str | None = None) -> None:
        if window_size is not None:
            window_size = check_int("window_size", window_size, minimum=0)
        self.fmt = "{median:.6f} ({global_avg:.6f})" if fmt is None else fmt
        self._window: collections.deque[Any] = collections.deque(maxlen=window_size)
        self._window_has_tensors = False
        # What the ranks have pooled is kept apart from what came since, so it is never sent twice.
        self._pooled_total: float = 0.0
        self._pooled_count: float = 0
        self._total: FloatOrTensor = 0.0
        self._count: FloatOrTensor = 0

    def update(self, value: FloatOrTensor, n: FloatOrTensor = 1) -> None:
        """Record ``value`` as the mean of ``n`` samples."""
        if (type(value) is float or type(value) is int) and type(n) is int and n:
            self._window.append(value)
            self._total = self._total + value * n
            self._count = self._count + n
            return
        value, n = as_scalar("value", value), as_scalar("n", n)
        self._window.append(snapshot(value))
        self._window_has_tensors |= not isinstance(value, (float, int))
        self._total = add(self._total, weigh(to_double(value), n))
        self._count = add(self._count, _widen_count(n))

    def synchronize_between_processes(self, group: Group = None) -> None:
        """Pool ``total`` and ``count`` over the group's ranks. Each keeps its own window."""
        if get_world_size(group) != 1:
            call = "SmoothedValue.synchronize_between_processes"
            self._pool(gather_results(self._sums, group, call=call), group)

    @property
    def deque(self) -> collections.deque[float]:
        """The window, oldest first."""
        if self._window_has_tensors:
            values = [read(value) for value in self._window]
            self._window.clear()
            self._window.extend(values)
            self._window_has_tensors = False
        return self._window

    @deque.setter
    def deque(self, window: collections.deque[float]) -> None:
        self._window, self._window_has_tensors = window, False

    @property
    def total(self) -> float:
        """The sum of ``value * n``."""
        self._total = read(self._total)
        return self._pooled_total + self._total

    @total.setter
    def total(self, total: float) -> None:
        self._pooled_total, self._total = 0.0, as_scalar("total", snapshot(total))

    @property
    def count(self) -> float:
        """The sum of ``n``."""
        self._count = read(self._count)
        return self._pooled_count + self._count

    @count.setter
    def count(self, count: float) -> None:
        self._pooled_count, self._count = 0, as_scalar("count", snapshot(count))

    @property
    def median(self) -> float:
        """The window's middle value, or the lower of its two middle ones."""
        return self._order_statistic(statistics.median_low)

    @property
    def avg(self) -> float:
        """The window's unweighted mean."""
        window = self.deque
        return sum(window) / len(window) if window else math.nan

    @property
    def global_avg(self) -> float:
        """The weighted mean of everything seen."""
        count = self.count
        return self.total / count if count else math.nan

    @property
    def max(self) -> float:
        """The window's largest value."""
        return self._order_statistic(max)

    @property
    def value(self) -> float:
        """The last value."""
        window = self.deque
        return window[-1] if window else math.nan

    def state_dict(self) -> dict[str, Any]:
        """Return the window, the sums and the format as plain Python values."""
        window = self.deque
        return {
            "window": list(window),
            "window_size": window.maxlen,
            "fmt": self.fmt,
        } | self._sums()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        window = collections.deque(state["window"], maxlen=state["window_size"])
        fmt, pooled, since = state["fmt"], state["pooled"], state["since"]
        self.deque, self.fmt = window, fmt
        self._pooled_total, self._pooled_count = pooled
        self._pooled_over = state.get("pooled_over")
        self._total, self._count = since

    def load_rank_states(self, states: list[dict[str, Any]], group: Group = None) -> None:
        """Restore what another number of ranks saved, so that each value still counts once."""
        self.load_state_dict(reshard(states, group))

    def __str__(self) -> str:
        try:
            return self.fmt.format(
                median=self.median,
                avg=self.avg,
                global_avg=self.global_avg,
                max=self.max,
                value=self.value,
            )
        except ValueError:
            if self.deque:
                raise
            return "nan"  # An integer format such as {value:d} cannot show it.

    def __getstate__(self) -> dict[str, Any]:
        self.state_dict()  # Reads what waits on a device, so that the pickle opens without one.
        return self.__dict__

    def _order_statistic(self, statistic: Callable[[Any], float]) -> float:
        # NaN compares false with everything, so the answer would depend on where it stands.
        window = self.deque
        return math.nan if not window or any(map(math.isnan, window)) else statistic(window)

    def _clear(self) -> None:
        self.deque = collections.deque(maxlen=self._window.maxlen)
        self.total, self.count = 0.0, 0

    def _sums(self) -> dict[str, Any]:
        self._total, self._count = read(self._total), read(self._count)
        sums = {
            "pooled": [self._pooled_total, self._pooled_count],
            "since": [self._total, self._count],
        }
        return sums if self._pooled_over is None else {**sums, "pooled_over": self._pooled_over}

    def _pool(self, ranks: list[dict[str, Any]], group: Group) -> None:
        """Take over the combined `_sums` of the group's ranks."""
        members = None
        if get_world_size(group) != get_world_size():
            members = torch.distributed.get_process_group_ranks(group)
        if any(sums["pooled"][1] and sums.get("pooled_over") != members for sums in ranks):
            raise ValueError(
                "a meter that was synchronized over one group cannot be over another, since "
                "values would be lost or count twice; reset it first, or use a second meter"
            )
        self._pooled_over = members
        # The ranks agree on what was pooled before, except one whose meter is new or was reset.
        total, count = max((sums["pooled"] for sums in ranks), key=lambda pooled: pooled[1])
        self._pooled_total = total + sum(sums["since"][0] for sums in ranks)
        self._pooled_count = count + sum(sums["since"][1] for sums in ranks)
        self._total, self._count = 0.0, 0


def reshard(states: Sequence[dict[str, Any] | None], group: Group) -> dict[str, Any]:
    """Return this rank's state, given each saved rank's, or None where it had no such meter."""
    own = list(filter(None, states[get_rank(group) :: get_world_size(group)]))
    since = [sum(state["since"][index] for state in own) for index in range(2)]
    return {**(own or list(filter(None, states)))[0], "since": since}


def _widen_count(n: FloatOrTensor) -> FloatOrTensor:
    if isinstance(n, (float, int)):
        return n
    return to_double(n) if n.is_floating_point() else n.long()
