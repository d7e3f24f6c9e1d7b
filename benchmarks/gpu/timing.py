"""Timing on a GPU, and the copy whose bandwidth is the ceiling."""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.harness import Contender, Job, compare

REHEARSAL = os.environ.get("PYUTILS_REHEARSAL") == "1"
DEVICE = "cpu" if REHEARSAL else "cuda"
measure = partial(compare, rounds=2 if REHEARSAL else 15, memory_on=DEVICE)


class HostEvent:
    """What a rehearsal has in place of ``torch.cuda.Event``."""

    def __init__(self, *, enable_timing: bool) -> None:
        self.milliseconds = 0.0

    def record(self) -> None:
        self.milliseconds = 1000 * time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "HostEvent") -> float:
        return end.milliseconds - self.milliseconds


Event = HostEvent if REHEARSAL else torch.cuda.Event


def cuda_events(run: Job, calls: int) -> float:
    start, end = Event(enable_timing=True), Event(enable_timing=True)
    run()  # keeps the device busy while the first timed call is being queued
    start.record()
    for _ in range(calls):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def ceiling(bytes_moved: int, target: float | None) -> Contender:
    """A copy that reads and writes so many bytes in all. The target is a share of its bandwidth."""
    source = torch.rand(bytes_moved // 8, device=DEVICE)
    destination = torch.empty_like(source)
    return Contender("floor", "copy of as many bytes", lambda: destination.copy_(source), target)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, backend="aot_eager" if REHEARSAL else "inductor")


def in_dtype(workload: str, dtype: torch.dtype) -> str:
    return workload if dtype == torch.float32 else f"{workload} in bf16"
