"""Times several ways to do one job in alternation, so that drift affects them alike."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from pytest_benchmark.fixture import BenchmarkFixture

from tests.memory import extra_peak_bytes

Job = Callable[[], object]
# Runs a job so many times and returns the seconds that took.
Timer = Callable[[Job, int], float]

SECONDS_PER_TURN = 0.02


@dataclass(frozen=True)
class Contender:
    role: Literal["plain", "peer", "pyutils", "floor"]
    name: str
    run: Job
    # The speed-up over this contender that pyutils aims for; 1 / 1.1 means within 1.1x of it.
    target: float | None = None


def wall_clock(run: Job, calls: int) -> float:
    _wait_for_gpu()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    _wait_for_gpu()
    return time.perf_counter() - start


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def compare(
    benchmark: BenchmarkFixture,
    subject: str,
    workload: str,
    contenders: Sequence[Contender],
    *,
    rounds: int = 15,
    timer: Timer = wall_clock,
    memory_on: str | None = None,
) -> None:
    """Record each contender's seconds per call and, on the device given, its peak memory.

    Callers check the contenders' results first. Exactly one has the role ``pyutils``.
    """
    (ours,) = (contender for contender in contenders if contender.role == "pyutils")
    calls = {}
    for contender in contenders:
        contender.run()
        calls[contender] = math.ceil(SECONDS_PER_TURN / max(timer(contender.run, 1), 1e-7))
    samples: dict[Contender, list[float]] = {contender: [] for contender in contenders}

    def take_turn(contender: Contender) -> None:
        samples[contender].append(timer(contender.run, calls[contender]) / calls[contender])

    def others_take_turns() -> None:
        for contender in contenders:
            if contender is not ours:
                take_turn(contender)

    benchmark.group = subject
    benchmark.pedantic(lambda: take_turn(ours), setup=others_take_turns, rounds=rounds)
    benchmark.extra_info.update(
        subject=subject,
        workload=workload,
        contenders=[
            {
                "role": contender.role,
                "name": contender.name,
                "target": contender.target,
                "seconds": statistics.median(samples[contender]),
                "spread": _spread(samples[contender]),
                "peak_bytes": extra_peak_bytes(contender.run, memory_on) if memory_on else None,
            }
            for contender in contenders
        ],
    )


def _spread(samples: list[float]) -> float:
    """Half the interquartile range, as a share of the median."""
    if len(samples) < 2:
        return 0.0
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return (high - low) / 2 / median
