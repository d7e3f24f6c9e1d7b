"""Times several ways to do one job in alternation, so that drift affects them alike."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from pytest_benchmark.fixture import BenchmarkFixture

from support.memory import extra_peak_bytes

Job = Callable[[], object]
# Runs a job so many times and returns the seconds that took.
Timer = Callable[[Job, int], float]

SECONDS_PER_TURN = 0.02
# A slow workload gets fewer rounds than it asks for, down to this many.
SECONDS_PER_WORKLOAD, FEWEST_ROUNDS = 15, 5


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
    time_limit: float = SECONDS_PER_WORKLOAD,
    timer: Timer = wall_clock,
    memory_on: str | None = None,
) -> None:
    """Record each contender's seconds per call and, on the device given, its peak memory.

    Callers check the contenders' results first. Exactly one has the role ``pyutils``.
    """
    (ours,) = (contender for contender in contenders if contender.role == "pyutils")
    seconds = {}
    for contender in contenders:
        warm_up = wall_clock(contender.run, 1)
        # A first call says little of a short job's time.
        seconds[contender] = warm_up if warm_up > 2 else max(timer(contender.run, 1), 1e-7)
    calls = {contender: math.ceil(SECONDS_PER_TURN / each) for contender, each in seconds.items()}
    rounds = min(rounds, max(FEWEST_ROUNDS, int(time_limit / sum(seconds.values()))))
    samples: dict[Contender, list[float]] = {contender: [] for contender in contenders}

    def take_turn(contender: Contender) -> None:
        samples[contender].append(timer(contender.run, calls[contender]) / calls[contender])

    def others_take_turns() -> None:
        for contender in contenders:
            if contender is not ours:
                take_turn(contender)

    benchmark.group = subject
    benchmark.pedantic(lambda: take_turn(ours), setup=others_take_turns, rounds=rounds)
    # Measuring memory takes another run, and only these roles' figures are shown.
    shown = [contender for contender in contenders if contender.role in ("pyutils", "peer")]
    peaks = {each: extra_peak_bytes(each.run, memory_on) for each in shown} if memory_on else {}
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
                "peak_bytes": peaks.get(contender),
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
