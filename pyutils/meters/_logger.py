"""Named meters, and progress lines for a training loop."""

import collections
import datetime
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch

from pyutils._core.ranks import gather_results
from pyutils.meters._scalars import as_scalar, read
from pyutils.meters._smoothed import SmoothedValue

T = TypeVar("T")


class MetricLogger:
    """A set of meters by name. Each is made on first use, and is also an attribute."""

    def __init__(self, delimiter: str = "\t") -> None:
        self.meters: dict[str, Any] = collections.defaultdict(SmoothedValue)
        self.delimiter = delimiter

    def update(self, **kwargs: Any) -> None:
        """Give each keyword's value to the meter of that name."""
        meters = self.meters
        for name, value in kwargs.items():
            if type(value) is not float and type(value) is not int:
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

    def synchronize_between_processes(self) -> None:
        """Pool the meters over all ranks by name, in one exchange however many there are.

        A rank gains the meters that only others have. A meter of another class synchronizes
        itself, so every rank must have it.
        """
        states, foreign = zip(*gather_results(self._describe_meters), strict=True)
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
                self.meters[name]._pool(holders)
        for name in foreign[0]:
            self.meters[name].synchronize_between_processes()

    def log_every(
        self, iterable: Iterable[T], print_freq: int, header: str | None = None
    ) -> Iterator[T]:
        """Yield the items, and print a line after the first, every ``print_freq`` and the last."""
        if not print_freq > 0:
            raise ValueError(f"print_freq must be positive, got {print_freq!r}")
        progress = _Progress(iterable)
        header = header or ""
        done, printed = 0, True
        start = resumed = time.perf_counter()
        for done, item in enumerate(iterable, start=1):
            progress.data_time.update(time.perf_counter() - resumed)
            yield item
            progress.step_time.update(time.perf_counter() - resumed)
            printed = (done - 1) % print_freq == 0 or done == progress.length
            if printed:
                print(self.delimiter.join([header, *progress.fields(done, str(self))]))
            resumed = time.perf_counter()
        if not printed:  # Only now is it known that this was the last step.
            progress.length = done
            print(self.delimiter.join([header, *progress.fields(done, str(self))]))
        elapsed = time.perf_counter() - start
        print(f"{header} Total time: {_clock(elapsed)} ({elapsed / max(done, 1):.6f} s / it)")

    def state_dict(self) -> dict[str, Any]:
        """Return each meter's state under its name."""
        for name, meter in self.meters.items():
            _require(name, meter, "state_dict")
        return {"meters": {name: meter.state_dict() for name, meter in self.meters.items()}}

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
                meter.deque.clear()
                meter.total, meter.count = 0.0, 0
        for name in saved:
            self.meters[name].load_state_dict(saved[name])

    def __getattr__(self, name: str) -> Any:
        # copy and pickle look up attributes before `meters` exists.
        meters = self.__dict__.get("meters", {})
        if name in meters:
            return meters[name]
        raise AttributeError(f"{type(self).__name__} has no attribute or meter {name!r}")

    def __str__(self) -> str:
        return self.delimiter.join(f"{name}: {meter!s}" for name, meter in self.meters.items())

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


class _Progress:
    """The timings of one pass over an iterable."""

    def __init__(self, iterable: Any) -> None:
        self.step_time = SmoothedValue(fmt="{avg:.6f}")
        self.data_time = SmoothedValue(fmt="{avg:.6f}")
        self.length: int | None
        try:
            self.length = len(iterable)
        except (TypeError, NotImplementedError):  # A DataLoader has `__len__` even if it fails.
            self.length = None

    def fields(self, done: int, meters: str) -> list[str]:
        if self.length is None:
            position, eta = f"[{done - 1}/?]", "?"
        else:
            position = f"[{done - 1:{len(str(self.length))}d}/{self.length}]"
            eta = _clock(self.step_time.global_avg * max(self.length - done, 0))
        fields = [position, f"eta: {eta}", meters]
        fields += [f"time: {self.step_time}", f"data: {self.data_time}"]
        if torch.cuda.is_available():
            fields.append(f"max mem: {torch.cuda.max_memory_allocated() / 2**20:.0f}")
        return fields


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=int(seconds)))


def _inherits(meter: Any, method: str) -> bool:
    """Return whether the meter uses `SmoothedValue`'s own version of a method."""
    return getattr(type(meter), method, None) is getattr(SmoothedValue, method)


def _require(name: str, meter: Any, method: str) -> None:
    if not hasattr(meter, method):
        raise TypeError(f"the meter {name!r} ({type(meter).__name__}) has no {method}()")
