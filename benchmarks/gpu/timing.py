"""The targets on a GPU. pytest collects this file only when it is named.

PYUTILS_REHEARSAL=1 runs the same code on small CPU tensors, and its figures mean nothing.
"""

import os
import time
from functools import partial

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch.nn.utils import rnn

from benchmarks import test_cross_entropy as loss
from benchmarks import test_ema as ema
from benchmarks.harness import Contender, Job, compare, wall_clock
from benchmarks.models import SHAPES, build_model, vit
from pyutils import LabelSmoothingCrossEntropy, pad_sequence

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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_ema_bandwidth(benchmark: BenchmarkFixture, dtype: torch.dtype) -> None:
    model = build_model(vit(32, 2) if REHEARSAL else vit(1024, 24), dtype, DEVICE)
    weights = [weight.detach() for weight in model.parameters()]
    averages = [weight.to(torch.float32, copy=True) for weight in weights]

    def foreach() -> None:
        torch._foreach_lerp_(averages, [weight.float() for weight in weights], 1 - ema.DECAY)

    entries = [(Contender("peer", "_foreach_lerp_", foreach), averages), ema.our_entry(model)]
    moved = sum(weight.numel() for weight in weights) * (dtype.itemsize + 2 * 4)
    contenders = [*ema.checked(model, entries), ceiling(moved, 0.92)]
    workload = "ViT-L" if dtype == torch.float32 else "ViT-L in bf16"
    measure(benchmark, "EMA", workload, contenders, timer=cuda_events)


@pytest.mark.parametrize(
    ("workload", "target"),
    [("ResNet-50", 1.2), ("512 tensors of 8 x 768", 3), ("2000 tensors of 256", 3)],
)
def test_ema_latency(benchmark: BenchmarkFixture, workload: str, target: float) -> None:
    model = build_model(SHAPES[workload]()[: 8 if REHEARSAL else None], device=DEVICE)
    weights = [weight.detach() for weight in model.parameters()]
    averages = [weight.clone() for weight in weights]
    foreach = partial(torch._foreach_lerp_, averages, weights, 1 - ema.DECAY)
    peer = Contender("peer", "_foreach_lerp_", foreach, target)
    contenders = ema.checked(model, [(peer, averages), ema.our_entry(model)])
    measure(benchmark, "EMA", workload, contenders, timer=wall_clock)


def test_padding(benchmark: BenchmarkFixture) -> None:
    lengths = torch.randint(16, 513, (256,)).tolist()
    rows = [torch.randint(50_000, (length,), device=DEVICE) for length in lengths]
    theirs, ours = (partial(pad, rows, True) for pad in (rnn.pad_sequence, pad_sequence))
    result = ours()
    assert torch.equal(result, theirs())
    contenders = [
        Contender("peer", "torch's pad_sequence", theirs, 10),
        Contender("pyutils", "pad_sequence", ours),
        Contender("floor", "clone", result.clone),
    ]
    measure(benchmark, "Padding", "256 int64 rows of 16 to 512", contenders, timer=wall_clock)


def loss_steps(rows: int, classes: int, dtype: torch.dtype, compiled: bool) -> list[Job]:
    """Forward and backward: ours, torch's and, if asked for, torch's when compiled."""
    logits = torch.randn(rows, classes, dtype=dtype, device=DEVICE, requires_grad=True)
    target = torch.randint(classes, (rows,), device=DEVICE)
    expected = loss.in_float32(loss.torch_loss, [logits], target)
    functions = [LabelSmoothingCrossEntropy(loss.SMOOTHING), loss.torch_loss]
    if compiled:
        torch.compiler.reset()
        backend = "aot_eager" if REHEARSAL else "inductor"
        functions.append(torch.compile(loss.torch_loss, dynamic=False, backend=backend))
    return [loss.checked_step(function, [logits], target, expected) for function in functions]


def test_loss_latency(benchmark: BenchmarkFixture) -> None:
    ours, eager = loss_steps(256, 1000, torch.float32, compiled=False)
    contenders = [Contender("peer", "eager", eager, 1.5), Contender("pyutils", "the loss", ours)]
    measure(benchmark, "Loss", "256 x 1000", contenders, timer=wall_clock)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("classes", [32000, 50257, 128256])
def test_loss_bandwidth(benchmark: BenchmarkFixture, classes: int, dtype: torch.dtype) -> None:
    rows = 2 if REHEARSAL else 8192
    ours, eager, compiled = loss_steps(rows, classes, dtype, compiled=True)
    contenders = [
        Contender("peer", "eager", eager, 3),
        Contender("peer", "compiled", compiled, 1),
        Contender("pyutils", "the loss", ours),
        ceiling(3 * rows * classes * dtype.itemsize, 0.9),
    ]
    workload = f"{rows} x {classes}" + ("" if dtype == torch.float32 else " in bf16")
    measure(benchmark, "Loss", workload, contenders, timer=cuda_events)
