"""``distillation_loss``, forward and backward."""

from functools import partial

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

from benchmarks.harness import Contender, compare
from pyutils import distillation_loss
from support.distillation import checked_steps, import_trl_loss, textbook_losses


@pytest.mark.parametrize(
    ("rows", "classes", "beta", "over_compiled"),
    [(1024, 32000, 0.5, 3), (1024, 32000, 0, None), (256, 1000, 0, None)],
)
def test_rows(
    benchmark: BenchmarkFixture, rows: int, classes: int, beta: float, over_compiled: float | None
) -> None:
    student, teacher = torch.randn(rows, classes, requires_grad=True), torch.randn(rows, classes)

    def textbook(student: Tensor, teacher: Tensor) -> Tensor:
        return textbook_losses(student, teacher, beta).mean()

    torch.compiler.reset()
    peers = [
        textbook,
        torch.compile(textbook, dynamic=False),
        partial(import_trl_loss(), beta=beta),
    ]
    eager, compiled, trl, ours = checked_steps(
        [*peers, partial(distillation_loss, beta=beta)], student, teacher
    )
    contenders = [
        Contender("peer", "eager", eager),
        Contender("peer", "compiled", compiled, over_compiled),
        Contender("peer", "TRL", trl),
        Contender("pyutils", "distillation_loss", ours),
    ]
    workload = f"{rows} x {classes}, {'JSD' if beta else 'KL'}"
    rounds = 5 if student.numel() > 10**7 else 25
    compare(benchmark, "Distillation", workload, contenders, rounds=rounds, memory_on="cpu")
