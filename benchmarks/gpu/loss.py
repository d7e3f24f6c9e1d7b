from functools import partial

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

from benchmarks.gpu.timing import (
    DEVICE,
    REHEARSAL,
    ceiling,
    compiled,
    cuda_events,
    in_dtype,
    measure,
)
from benchmarks.harness import Contender, wall_clock
from benchmarks.losses import SMOOTHING, checked_step, in_float32, torch_loss
from pyutils import cross_entropy

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def contenders_for(
    logits: Tensor,
    target: Tensor,
    over_eager: float | None,
    over_compiled: float | None,
    **options: float,
) -> list[Contender]:
    """Forward and backward, with smoothing."""

    def theirs(logits: Tensor, target: Tensor) -> Tensor:
        if softcap := options.get("softcap"):
            logits = softcap * torch.tanh(logits / softcap)
        if target.is_floating_point():
            target = target.to(logits.dtype)
        return torch_loss(logits, target)

    expected = in_float32(theirs, [logits.requires_grad_()], target)
    step = partial(checked_step, leaves=[logits], target=target, expected=expected)
    ours = partial(cross_entropy, label_smoothing=SMOOTHING, **options)
    return [
        Contender("peer", "eager", step(theirs), over_eager),
        Contender("peer", "compiled", step(compiled(theirs)), over_compiled),
        Contender("pyutils", "cross_entropy", step(ours)),
    ]


@DTYPES
@pytest.mark.parametrize("classes", [32000, 50257, 128256])
def test_bandwidth(benchmark: BenchmarkFixture, classes: int, dtype: torch.dtype) -> None:
    logits = torch.randn(2 if REHEARSAL else 8192, classes, dtype=dtype, device=DEVICE)
    target = torch.randint(classes, logits.shape[:1], device=DEVICE)
    contenders = [*contenders_for(logits, target, 3, 1), ceiling(3 * logits.nbytes, 0.9)]
    measure(benchmark, "Loss", in_dtype(f"8192 x {classes}", dtype), contenders, timer=cuda_events)


@pytest.mark.parametrize("kind", ["indices", "probabilities"])
def test_latency(benchmark: BenchmarkFixture, kind: str) -> None:
    logits, scores = (torch.randn(256, 1000, device=DEVICE) for _ in range(2))
    target = scores.argmax(1) if kind == "indices" else scores.softmax(1)
    contenders = [*contenders_for(logits, target, 1.5, None), ceiling(3 * logits.nbytes, None)]
    measure(benchmark, "Loss", f"256 x 1000, {kind}", contenders, timer=wall_clock)


@pytest.mark.parametrize(
    ("workload", "shape", "options"),
    [
        ("8192 x 32000, softcap", (8192, 32000), {"softcap": 30.0}),
        ("8 images of 19 x 512 x 1024", (8, 19, 512, 1024), {}),
        ("4 x 4,000,000", (4, 4_000_000), {}),
        ("8192 x 21843, probabilities", (8192, 21843), {}),
    ],
)
def test_other_kernels(
    benchmark: BenchmarkFixture, workload: str, shape: tuple[int, ...], options: dict[str, float]
) -> None:
    shape = tuple(min(size, 24) for size in shape) if REHEARSAL else shape
    logits, scores = (torch.randn(shape, dtype=torch.bfloat16, device=DEVICE) for _ in range(2))
    is_soft = "probabilities" in workload
    target = scores.softmax(1) if is_soft else scores.argmax(1)
    contenders = contenders_for(logits, target, None, None, **options)
    contenders.append(ceiling((5 if is_soft else 3) * logits.nbytes, None))
    measure(benchmark, "Loss", f"{workload} in bf16", contenders, timer=cuda_events)
