"""Named meters, and progress lines for a training loop."""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor

from pyutils._core.checks import check_choice
from pyutils._core.ranks import Group, gather_results, get_rank, is_main_process
from pyutils.meters._average import AverageMeter
from pyutils.meters._progress import print_lines, show_bar
from pyutils.meters._scalars import as_scalar, read
from pyutils.meters._smoothed import SmoothedValue, reshard
from pyutils.meters._text import printable

T = TypeVar("T")
Sink = Callable[[Any, dict[str, float]], object]

_STATISTICS = ("median", "avg", "global_avg", "max", "value")
_OF_AVERAGE_METER = {"global_avg": "avg", "value": "val"}


class MetricLogger:
    """A set of meters by name. Each is made on first use, and is also an attribute.

    Args:
        delimiter: What joins the fields of a line.
        sinks: Functions of ``(step, values)`` that `write` calls, such as a `JsonLog`.

    Example:
        >>> logger = pyutils.MetricLogger()
        >>> logger.update(loss=torch.tensor(0.5))
        >>> str(logger), logger.loss.global_avg
        ('loss: 0.500000 (0.500000)', 0.5)
    """

    _sinks: Sequence[Sink] = ()

    def __init__(self, delimiter: str = "\t", *, sinks: Iterable[Sink] = ()) -> None:
        self.meters: dict[str, Any] = collections.defaultdict(SmoothedValue)
        self.delimiter = delimiter
        if not isinstance(sinks, Iterable) or not all(map(callable, listed := list(sinks))):
            raise TypeError(f"sinks must be a list of functions of (step, values), got {sinks!r}")
        self._sinks = listed

    def update(self, **kwargs: Any) -> None:
        """Give each keyword's value to the meter of that name. None is skipped."""
        meters = self.meters
        for name, value in kwargs.items():
            if type(value) is Tensor and value.is_cpu:
                try:  # noqa: SIM105 (`suppress` would take longer than the update)
                    value = value.item()
                except RuntimeError:  # `as_scalar` explains.
                    pass
            if type(value) is not float and type(value) is not int:
                if value is None:
                    continue
                value = as_scalar(name, value)
                meter = meters[name]
                # Other meters expect Python numbers.
                meter.update(value if _inherits(meter, "update") else read(value))
            elif type(meter := meters[name]) is SmoothedValue:
                # `SmoothedValue.update` in line: the call is a large share of the time.
                meter._window.append(value)
                meter._total = meter._total + value
                meter._count = meter._count + 1
            else:
                meter.update(value)

    def add_meter(self, name: str, meter: Any) -> None:
        """Use ``meter`` for ``name``: a `SmoothedValue`, or any object with an ``update``."""
        self.meters[name] = meter

    def as_dict(self, statistic: str = "global_avg") -> dict[str, float]:
        """Return one statistic of each meter as a Python number. Empty meters are left out."""
        check_choice("statistic", statistic, _STATISTICS)
        values = {}
        for name, meter in self.meters.items():
            if _is_empty(meter):
                continue
            attribute = statistic
            if isinstance(meter, AverageMeter):
                attribute = _OF_AVERAGE_METER.get(statistic, statistic)
            if (value := getattr(meter, attribute, None)) is None:
                raise TypeError(f"the meter {name!r} ({type(meter).__name__}) has no {statistic}")
            values[name] = read(as_scalar(name, value))
        return values

    def write(self, step: int, statistic: str = "value") -> None:
        """On rank 0, call each sink with ``step`` and ``as_dict(statistic)``."""
        check_choice("statistic", statistic, _STATISTICS)
        if self._sinks and is_main_process():
            values = self.as_dict(statistic)
            for sink in self._sinks:
                sink(step, dict(values))  # A copy, since some sinks add keys of their own.

    def reset(self) -> None:
        """Empty every meter. Each keeps its place, its window size and its format."""
        for name, meter in self.meters.items():
            if not isinstance(meter, SmoothedValue):
                _require(name, meter, "reset")
        for meter in self.meters.values():
            meter.reset() if hasattr(meter, "reset") else meter._clear()

    def synchronize_between_processes(self, group: Group = None) -> None:
        """Pool the meters over the group's ranks by name, in one exchange however many there are.

        A rank gains the meters that only others have. A meter of another class synchronizes
        itself, so every rank must have it.
        """
        call = "MetricLogger.synchronize_between_processes"
        states, foreign = zip(*gather_results(self._describe_meters, group, call=call), strict=True)
        if any(names != foreign[0] for names in foreign):
            raise ValueError(
                "meters that synchronize themselves must be on every rank, "
                f"but the ranks have {list(foreign)}"
            )
        if len(states) > 1:
            for name in dict.fromkeys(name for rank in states for name in rank):
                holders = [rank[name] for rank in states if name in rank]
                if name not in self.meters:
                    self.meters[name].load_state_dict(holders[0])
                self.meters[name]._pool(holders, group)
        options = {} if group is None else {"group": group}
        for name in foreign[0]:
            self.meters[name].synchronize_between_processes(**options)

    def log_every(
        self,
        iterable: Iterable[T],
        print_freq: int,
        header: str | None = None,
        *,
        progress_bar: bool = False,
    ) -> Iterator[T]:
        """Yield the items, and show the meters after the first, every ``print_freq`` and the last.

        They are printed as lines, or with ``progress_bar`` shown beside tqdm's bar on rank 0.
        """
        if not print_freq > 0:
            raise ValueError(f"print_freq must be positive, got {print_freq!r}")
        header = printable(header or "")
        if progress_bar:
            yield from show_bar(iterable, print_freq, header, self._beside_bar)
        else:
            yield from print_lines(iterable, print_freq, header, self.__str__, self.delimiter)

    def state_dict(self) -> dict[str, Any]:
        """Return each meter's state under its name, and that of any sink that has one."""
        for name, meter in self.meters.items():
            _require(name, meter, "state_dict")
        state: dict[str, Any] = {
            "meters": {name: meter.state_dict() for name, meter in self.meters.items()}
        }
        if sinks := self._stateful_sinks():
            state["sinks"] = [sink.state_dict() for sink in sinks]
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the saved meters. Add those of other classes first.

        A `SmoothedValue` that was not saved is emptied, and keeps its format.
        """
        saved = state["meters"]
        for name in saved:
            if name in self.meters:
                _require(name, self.meters[name], "load_state_dict")
            elif "window" not in saved[name]:
                raise ValueError(
                    f"the saved meter {name!r} is no SmoothedValue: add_meter it first"
                )
        for name, meter in self.meters.items():
            if name not in saved and isinstance(meter, SmoothedValue):
                meter._clear()
        for name in saved:
            self.meters[name].load_state_dict(saved[name])
        # A run that only evaluates may have other sinks, or none.
        if len(sinks := self._stateful_sinks()) == len(state.get("sinks", ())):
            for index, sink in enumerate(sinks):
                sink.load_state_dict(state["sinks"][index])

    def load_rank_states(self, states: list[dict[str, Any]], group: Group = None) -> None:
        """Restore what another number of ranks saved, so that each value still counts once."""
        own = states[get_rank(group) if get_rank(group) < len(states) else 0]
        meters, saved = dict(own["meters"]), [state["meters"] for state in states]
        for name in dict.fromkeys(n for rank in saved for n in rank if "since" in rank[n]):
            meters[name] = reshard([rank.get(name) for rank in saved], group)
        self.load_state_dict({**own, "meters": meters})

    def __getattr__(self, name: str) -> Any:
        # copy and pickle look up attributes before `meters` exists.
        meters = self.__dict__.get("meters", {})
        if name in meters:
            return meters[name]
        raise AttributeError(f"{type(self).__name__} has no attribute or meter {name!r}")

    def __str__(self) -> str:
        return self.delimiter.join(_field(name, meter) for name, meter in self.meters.items())

    def _beside_bar(self) -> str:
        return ", ".join(_field(name, m) for name, m in self.meters.items() if not _is_empty(m))

    def _stateful_sinks(self) -> list[Any]:
        return [sink for sink in self._sinks if hasattr(sink, "state_dict")]

    def _describe_meters(self) -> tuple[dict[str, Any], list[str]]:
        """Return the states of the meters to pool, and the sorted names of the others."""
        states, foreign = {}, []
        for name, meter in self.meters.items():
            if _inherits(meter, "synchronize_between_processes"):
                states[name] = SmoothedValue.state_dict(meter)
            else:
                _require(name, meter, "synchronize_between_processes")
                foreign.append(name)
        return states, sorted(foreign)


def _field(name: object, meter: Any) -> str:
    return f"{printable(name)}: {meter!s}"


def _is_empty(meter: Any) -> bool:
    if isinstance(meter, SmoothedValue):
        return not (meter.count or meter.deque)
    return isinstance(meter, AverageMeter) and type(meter.count) is int and not meter.count


def _inherits(meter: Any, method: str) -> bool:
    """Return whether the meter uses `SmoothedValue`'s own version of a method."""
    return getattr(type(meter), method, None) is getattr(SmoothedValue, method)


def _require(name: str, meter: Any, method: str) -> None:
    if not hasattr(meter, method):
        raise TypeError(f"the meter {name!r} ({type(meter).__name__}) has no {method}()")
