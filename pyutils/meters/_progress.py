"""Showing a loop's progress, as printed lines or as a bar.

Both ask for the meters' text only every ``print_freq`` steps, since that waits for the device.
"""

import datetime
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from pyutils._core.ranks import is_main_process
from pyutils.meters._smoothed import SmoothedValue

T = TypeVar("T")


def print_lines(
    iterable: Iterable[T], print_freq: int, header: str, meters: Callable[[], str], delimiter: str
) -> Iterator[T]:
    step_time, data_time = SmoothedValue(fmt="{avg:.6f}"), SmoothedValue(fmt="{avg:.6f}")

    def print_line(done: int, length: int | None) -> None:
        if length is None:
            position, eta = f"[{done - 1}/?]", "?"
        else:
            position = f"[{done - 1:{len(str(length))}d}/{length}]"
            eta = _clock(step_time.global_avg * max(length - done, 0))
        fields = [header, position, f"eta: {eta}", meters()]
        fields += [f"time: {step_time}", f"data: {data_time}"]
        if torch.cuda.is_available():
            fields.append(f"max mem: {torch.cuda.max_memory_allocated() / 2**20:.0f}")
        print(delimiter.join(fields))

    length = _length(iterable)
    done, printed = 0, True
    start = resumed = time.perf_counter()
    for done, item in enumerate(iterable, start=1):
        data_time.update(time.perf_counter() - resumed)
        yield item
        step_time.update(time.perf_counter() - resumed)
        printed = (done - 1) % print_freq == 0 or done == length
        if printed:
            print_line(done, length)
        resumed = time.perf_counter()
    if not printed:  # Only now is it known that this was the last step.
        print_line(done, done)
    elapsed = time.perf_counter() - start
    print(f"{header} Total time: {_clock(elapsed)} ({elapsed / max(done, 1):.6f} s / it)")


def show_bar(
    iterable: Iterable[T], print_freq: int, header: str, meters: Callable[[], str]
) -> Iterator[T]:
    from tqdm.auto import tqdm

    if not is_main_process():
        yield from iterable
        return
    with tqdm(desc=header, total=_length(iterable), dynamic_ncols=True) as bar:
        for index, item in enumerate(iterable):
            yield item
            if index % print_freq == 0:
                bar.set_postfix_str(meters(), refresh=False)
            bar.update()
        bar.set_postfix_str(meters(), refresh=False)


def _length(iterable: Any) -> int | None:
    try:
        return len(iterable)
    except (TypeError, NotImplementedError):  # A DataLoader has `__len__` even if it fails.
        return None


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=int(seconds)))
