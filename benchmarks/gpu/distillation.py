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
from benchmarks.harness import Contender
from pyutils import distillation_loss
from support.distillation import checked_steps, textbook_losses


@pytest.mark.parametrize("beta", [0, 0.5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("classes", [32000, 50257, 128256])
def test_bandwidth(
    benchmark: BenchmarkFixture, classes: int, dtype: torch.dtype, beta: float
) -> None:
    rows = 2 if REHEARSAL else 8192
    student, teacher = (torch.randn(rows, classes, dtype=dtype, device=DEVICE) for _ in range(2))

    def textbook(student: Tensor, teacher: Tensor) -> Tensor:
        return textbook_losses(student.float(), teacher.float(), beta).mean()

    losses = [textbook, compiled(textbook), partial(distillation_loss, beta=beta)]
    eager, fused, ours = checked_steps(losses, student.requires_grad_(), teacher)
    contenders = [
        Contender("peer", "eager", eager, 3),
        Contender("peer", "compiled", fused, 1),
        Contender("pyutils", "distillation_loss", ours),
        ceiling(5 * student.nbytes, 0.9),  # both read in each direction, and the gradient written
    ]
    workload = in_dtype(f"8192 x {classes}, {'JSD' if beta else 'KL'}", dtype)
    measure(benchmark, "Distillation", workload, contenders, timer=cuda_events)
