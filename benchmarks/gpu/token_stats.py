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
from benchmarks.losses import checked_step, in_float32
from pyutils import token_stats


def theirs(logits: Tensor, target: Tensor) -> Tensor:
    log_probs = logits.float().log_softmax(-1)
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    return (log_probs.gather(-1, target[:, None])[:, 0] + 0.1 * entropy).mean()


def ours(logits: Tensor, target: Tensor) -> Tensor:
    stats = token_stats(logits, target)
    return (stats.log_prob + 0.1 * stats.entropy).mean()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("classes", [32000, 50257, 128256])
def test_bandwidth(benchmark: BenchmarkFixture, classes: int, dtype: torch.dtype) -> None:
    rows = 2 if REHEARSAL else 8192
    logits = torch.randn(rows, classes, dtype=dtype, device=DEVICE, requires_grad=True)
    target = torch.randint(classes, (rows,), device=DEVICE)
    expected = in_float32(theirs, [logits], target)
    step = partial(checked_step, leaves=[logits], target=target, expected=expected)
    contenders = [
        Contender("peer", "eager", step(theirs), 3),
        Contender("peer", "compiled", step(compiled(theirs)), 1),
        Contender("pyutils", "token_stats", step(ours)),
        ceiling(3 * logits.nbytes, 0.9),
    ]
    workload = in_dtype(f"8192 x {classes}", dtype)
    measure(benchmark, "Token statistics", workload, contenders, timer=cuda_events)
