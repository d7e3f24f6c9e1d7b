"""A linear layer and its loss, forward and backward."""

from collections.abc import Callable
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

from benchmarks.harness import Contender, Job, compare
from benchmarks.test_cross_entropy import checked_step, in_float32
from pyutils import linear_cross_entropy, linear_token_stats

Shape = tuple[int, int, int]  # tokens, width, classes


def eager_loss(hidden: Tensor, weight: Tensor, target: Tensor, **options: float) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight), target, **options)


def checked_steps(
    shape: Shape, dtype: torch.dtype, device: str, reference: Callable[..., Tensor]
) -> Callable[[Callable[..., Tensor]], Job]:
    """Makes one random problem, and returns what turns a loss into a checked step on it."""
    tokens, width, classes = shape
    hidden = torch.randn(tokens, width, dtype=dtype, device=device)
    weight = torch.randn(classes, width, dtype=dtype, device=device) / width**0.5
    leaves = [hidden.requires_grad_(), weight.requires_grad_()]
    target = torch.randint(classes, (tokens,), device=device)
    expected = in_float32(reference, leaves, target)
    return lambda loss_of: checked_step(loss_of, leaves, target, expected)


def three_matmuls(shape: Shape, dtype: torch.dtype, device: str) -> Job:
    tokens, width, classes = shape
    hidden, weight = (torch.randn(n, width, dtype=dtype, device=device) for n in (tokens, classes))
    logits = hidden.new_zeros(tokens, classes)
    grad_hidden, grad_weight = torch.zeros_like(hidden), torch.zeros_like(weight)

    def run() -> None:
        torch.mm(hidden, weight.T, out=logits)
        torch.mm(logits, weight, out=grad_hidden)
        torch.mm(logits.T, hidden, out=grad_weight)

    return run


def loss_contenders(
    shape: Shape,
    dtype: torch.dtype,
    device: str,
    *,
    smoothing: float = 0.0,
    over_eager: float | None = None,
    over_floor: float | None = None,
) -> list[Contender]:
    eager = partial(eager_loss, label_smoothing=smoothing)
    step = checked_steps(shape, dtype, device, eager)
    ours = partial(linear_cross_entropy, label_smoothing=smoothing)
    contenders = [
        Contender("peer", "eager", step(eager), over_eager),
        Contender("pyutils", "linear_cross_entropy", step(ours)),
        Contender("floor", "three matmuls", three_matmuls(shape, dtype, device), over_floor),
    ]
    # Given smoothing, or no options, torch's function is the eager code above.
    if hasattr(torch.nn, "LinearCrossEntropyOptions") and not smoothing:
        chunked = partial(F.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions())
        contenders.append(Contender("peer", "chunked F.linear_cross_entropy", step(chunked)))
    return contenders


def describe(shape: Shape, dtype: torch.dtype = torch.float32) -> str:
    return " x ".join(map(str, shape)) + ("" if dtype == torch.float32 else " in bf16")


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        (
            (4096, 256, 32000),
            torch.float32,
            {"smoothing": 0.1, "over_eager": 1.5, "over_floor": 1 / 1.15},
        ),
        ((1024, 576, 49152), torch.float32, {"over_floor": 1 / 1.1}),
        ((256, 512, 16032), torch.bfloat16, {}),
    ],
    ids=["smoothed", "wide", "bfloat16"],
)
def test_loss(
    benchmark: BenchmarkFixture, shape: Shape, dtype: torch.dtype, options: dict[str, float]
) -> None:
    contenders = loss_contenders(shape, dtype, "cpu", **options)
    compare(
        benchmark, "Linear + loss", describe(shape, dtype), contenders, rounds=5, memory_on="cpu"
    )


def test_token_stats(benchmark: BenchmarkFixture) -> None:
    """A policy's mean log-probability with an entropy bonus."""

    def eager(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        log_probs = F.linear(hidden, weight).log_softmax(-1)
        entropy = -(log_probs.exp() * log_probs).sum(-1)
        return (log_probs.gather(-1, target.unsqueeze(-1)).squeeze(-1) + 0.01 * entropy).mean()

    def ours(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        stats = linear_token_stats(hidden, weight, target)
        return (stats.log_prob + 0.01 * stats.entropy).mean()

    shape = (2048, 256, 32000)
    step = checked_steps(shape, torch.float32, "cpu", eager)
    contenders = [
        Contender("peer", "eager", step(eager)),
        Contender("pyutils", "linear_token_stats", step(ours)),
        Contender("floor", "three matmuls", three_matmuls(shape, torch.float32, "cpu")),
    ]
    compare(
        benchmark, "Linear + token stats", describe(shape), contenders, rounds=5, memory_on="cpu"
    )
