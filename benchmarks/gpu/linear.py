from functools import partial

import pytest
import torch
import torch.nn.functional as F
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

from benchmarks import test_cross_entropy as loss
from benchmarks.gpu.timing import (
    DEVICE,
    REHEARSAL,
    compiled,
    cuda_events,
    measure,
)
from benchmarks.harness import Contender
from pyutils import (
    linear_cross_entropy,
)

WIDTH, CLASSES = (16, 500) if REHEARSAL else (4096, 128256)


def theirs(features: Tensor, head: Tensor, target: Tensor) -> Tensor:
    return loss.torch_loss(F.linear(features, head), target)


def expected_in_blocks(leaves: list[Tensor], target: Tensor) -> list[Tensor]:
    """The float32 logits of every token, with torch's temporaries, would not fit in 80 GB."""
    features, head = (leaf.detach().float().requires_grad_() for leaf in leaves)
    blocks = list(zip(features.split(2048), target.split(2048), strict=True))
    total = features.new_zeros(())
    for block, block_target in blocks:
        share = theirs(block, head, block_target) * (len(block) / len(features))
        share.backward()
        total += share.detach()
    return [total, features.grad, head.grad]


@pytest.mark.parametrize("tokens", [2048, 8192, 32768])
def test_linear_loss(benchmark: BenchmarkFixture, tokens: int) -> None:
    rows = tokens // 256 if REHEARSAL else tokens
    random = partial(torch.randn, dtype=torch.bfloat16, device=DEVICE)
    features, head = random(rows, WIDTH), random(CLASSES, WIDTH) / WIDTH**0.5
    leaves = [leaf.detach().requires_grad_() for leaf in (features, head)]
    target = torch.randint(CLASSES, (rows,), device=DEVICE)
    expected = expected_in_blocks(leaves, target)
    step = partial(loss.checked_step, leaves=leaves, target=target, expected=expected)

    def matmuls() -> object:
        logits = features @ head.T
        return logits @ head, logits.T @ features

    ours = partial(linear_cross_entropy, label_smoothing=loss.SMOOTHING)
    contenders = [
        Contender("peer", "eager", step(theirs)),
        Contender("peer", "compiled", step(compiled(theirs))),
        Contender("pyutils", "linear_cross_entropy", step(ours)),
        Contender("floor", "three matmuls", matmuls, 1 / 1.15),
    ]
    workload = f"{tokens} x 4096 x 128256 in bf16"
    measure(benchmark, "Linear + loss", workload, contenders, timer=cuda_events)
