"""A linear layer and its loss, forward and backward."""

from collections.abc import Callable
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

from benchmarks.harness import Contender, Job, compare
from benchmarks.losses import checked_step, in_float32, matmuls, random_head, sized
from pyutils import linear_cross_entropy, linear_distillation_loss, linear_token_stats
from pyutils.ops import linear_chunks
from support.distillation import textbook_losses

Shape = tuple[int, int, int]  # tokens, width, classes
Loss = Callable[..., Tensor]


def problem(shape: Shape, dtype: torch.dtype, reference: Loss) -> tuple[Callable[[Loss], Job], Job]:
    """What turns a loss into a checked step on one random problem, and that problem's matmuls."""
    leaves = [tensor.requires_grad_() for tensor in random_head(shape, dtype, "cpu")]
    target = torch.randint(shape[2], shape[:1])
    expected = in_float32(reference, leaves, target)
    return partial(checked_step, leaves=leaves, target=target, expected=expected), matmuls(*leaves)


@pytest.mark.parametrize(
    ("shape", "dtype", "smoothing", "over_eager", "over_floor"),
    [
        ((4096, 256, 32000), torch.float32, 0.1, 1.5, 1 / 1.15),
        ((1024, 576, 49152), torch.float32, 0.0, None, 1 / 1.1),
        ((256, 512, 16032), torch.bfloat16, 0.0, None, None),
    ],
    ids=["smoothed", "wide", "bfloat16"],
)
def test_loss(
    benchmark: BenchmarkFixture,
    shape: Shape,
    dtype: torch.dtype,
    smoothing: float,
    over_eager: float | None,
    over_floor: float | None,
) -> None:
    def eager(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(hidden, weight), target, label_smoothing=smoothing)

    step, floor = problem(shape, dtype, eager)
    ours = partial(linear_cross_entropy, label_smoothing=smoothing)
    contenders = [
        Contender("peer", "eager", step(eager), over_eager),
        Contender("pyutils", "linear_cross_entropy", step(ours)),
        Contender("floor", "three matmuls", floor, over_floor),
    ]
    # Given smoothing, or no options, torch's function is the eager code above.
    if hasattr(torch.nn, "LinearCrossEntropyOptions") and not smoothing:
        chunked = partial(F.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions())
        contenders.append(Contender("peer", "chunked F.linear_cross_entropy", step(chunked)))
    compare(benchmark, "Linear + loss", sized(shape, dtype), contenders, rounds=5, memory_on="cpu")


@pytest.mark.parametrize(
    ("shortcut", "without"),
    [
        ("blocks of classes", {"_CLASSES_PER_THREAD": 2**30}),
        ("huge pages", {"on_huge_pages": lambda tensor: tensor}),
    ],
    ids=["blocks", "huge pages"],
)
def test_shortcut(benchmark: BenchmarkFixture, shortcut: str, without: dict[str, object]) -> None:
    shape = (256, 768, 50257)
    step, _ = problem(shape, torch.float32, lambda x, w, y: F.cross_entropy(F.linear(x, w), y))
    ours = step(linear_cross_entropy)

    def slower() -> None:
        with mock.patch.multiple(linear_chunks, **without):
            ours()

    contenders = [Contender("plain", "without", slower), Contender("pyutils", "with", ours)]
    workload = f"{sized(shape)}: gain from {shortcut}"
    compare(benchmark, "Linear + loss", workload, contenders, rounds=7)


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
    step, floor = problem(shape, torch.float32, eager)
    contenders = [
        Contender("peer", "eager", step(eager)),
        Contender("pyutils", "linear_token_stats", step(ours)),
        Contender("floor", "three matmuls", floor),
    ]
    compare(benchmark, "Linear + token stats", sized(shape), contenders, rounds=5, memory_on="cpu")


@pytest.mark.parametrize(
    ("name", "beta"), [("KL", 0.0), ("JSD", 0.5), ("reverse KL", 1.0)], ids=["kl", "jsd", "reverse"]
)
def test_distillation(benchmark: BenchmarkFixture, name: str, beta: float) -> None:
    tiled = pytest.importorskip("trl.kernels.chunked_divergence").ChunkedDivergenceFunction
    shape = (1024, 576, 49152)
    student = [tensor.requires_grad_() for tensor in random_head(shape, torch.float32, "cpu")]
    teacher = random_head(shape, torch.float32, "cpu")

    def eager(hidden: Tensor, weight: Tensor, teacher: list[Tensor]) -> Tensor:
        return textbook_losses(F.linear(hidden, weight), F.linear(*teacher), beta).mean()

    def trl(hidden: Tensor, weight: Tensor, teacher: list[Tensor]) -> Tensor:
        return tiled.apply(hidden, weight, None, *teacher, None, beta)[0].mean()

    def ours(hidden: Tensor, weight: Tensor, teacher: list[Tensor]) -> Tensor:
        return linear_distillation_loss(hidden, weight, *teacher, beta=beta)

    expected = in_float32(eager, student, teacher)
    step = partial(checked_step, leaves=student, target=teacher, expected=expected)
    contenders = [
        Contender("peer", "eager", step(eager)),
        Contender("pyutils", "linear_distillation_loss", step(ours)),
        Contender("floor", "four matmuls", matmuls(*student, *teacher), 1 / 1.25),
    ]
    if name == "JSD":  # These take minutes, so they run for one divergence.
        contenders.append(Contender("peer", "compiled", step(torch.compile(eager, dynamic=False))))
        contenders.append(Contender("peer", "TRL", step(trl)))
    workload = f"{sized(shape)}, {name}"
    compare(benchmark, "Linear + distillation", workload, contenders, rounds=3, memory_on="cpu")
