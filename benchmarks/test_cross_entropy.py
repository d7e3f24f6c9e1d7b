"""Forward and backward, with a label smoothing of 0.1 unless the workload says otherwise."""

import os
from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

from benchmarks.harness import Contender, Job, compare
from benchmarks.losses import SMOOTHING, checked_step, in_float32, sized, torch_loss
from pyutils import LabelSmoothingCrossEntropy, cross_entropy, token_stats
from pyutils.ops import native

TORCH_HAS_HUGE_PAGES = os.environ.get("THP_MEM_ALLOC_ENABLE") == "1"
LARGE = (3.5, None, None) if TORCH_HAS_HUGE_PAGES else (8, 2.3, 0.8)
# (rows, classes): the float32 targets over eager, compiled and the floor.
TARGETS = {
    (128, 10): (1.3, None, None),
    (256, 1000): (2.2, None, None),
    (4096, 1000): (3.5, 2.5, None),
    (4000, 1003): (3.5, None, None),
    (2048, 32000): LARGE,
    (2048, 50257): LARGE,
    (1024, 128256): LARGE,
}


def plain_loss(logits: Tensor, target: Tensor) -> Tensor:
    log_probs = logits.log_softmax(-1)
    nll = -log_probs.gather(-1, target.unsqueeze(-1)).squeeze(-1)
    return ((1 - SMOOTHING) * nll - SMOOTHING * log_probs.mean(-1)).mean()


def run_loss(benchmark: BenchmarkFixture, rows: int, classes: int, dtype: torch.dtype) -> None:
    logits = torch.randn(rows, classes, dtype=dtype, requires_grad=True)
    target = torch.randint(classes, (rows,))
    expected = in_float32(torch_loss, [logits], target)
    torch.compiler.reset()
    plain, eager, compiled, ours = (
        checked_step(loss_of, [logits], target, expected)
        for loss_of in (
            plain_loss,
            torch_loss,
            torch.compile(torch_loss, dynamic=False),
            LabelSmoothingCrossEntropy(SMOOTHING),
        )
    )
    data, out = logits.detach(), torch.zeros_like(logits)
    is_float32 = dtype == torch.float32
    over_eager, over_compiled, over_floor = TARGETS[rows, classes] if is_float32 else [None] * 3
    contenders = [
        Contender("plain", "log_softmax and gather", plain),
        Contender("peer", "eager", eager, over_eager),
        Contender("peer", "compiled", compiled, over_compiled),
        Contender("pyutils", "LabelSmoothingCrossEntropy", ours),
        Contender("floor", "sum and copy_", lambda: (data.sum(), out.copy_(data)), over_floor),
    ]
    workload = sized(logits.shape, dtype)
    workload += ", torch on huge pages" if TORCH_HAS_HUGE_PAGES else ""
    rounds = 15 if logits.numel() > 10**7 else 45
    compare(benchmark, "Loss", workload, contenders, rounds=rounds, memory_on="cpu")


@pytest.mark.parametrize("shape", list(TARGETS)[:4], ids=str)
def test_small(benchmark: BenchmarkFixture, shape: tuple[int, int]) -> None:
    run_loss(benchmark, *shape, torch.float32)


@pytest.mark.parametrize("shape", list(TARGETS)[4:], ids=str)
def test_large(benchmark: BenchmarkFixture, shape: tuple[int, int]) -> None:
    run_loss(benchmark, *shape, torch.float32)


@pytest.mark.parametrize("shape", [(4096, 1000), (2048, 32000)], ids=str)
def test_bfloat16(benchmark: BenchmarkFixture, shape: tuple[int, int]) -> None:
    run_loss(benchmark, *shape, torch.bfloat16)


@pytest.mark.parametrize("shape", [(32, 10), (128, 100)], ids=str)
@pytest.mark.parametrize("backward", [True, False])
def test_unsmoothed(benchmark: BenchmarkFixture, shape: tuple[int, int], backward: bool) -> None:
    logits = torch.randn(shape, requires_grad=backward)
    target = torch.randint(shape[1], shape[:1])
    expected = in_float32(F.cross_entropy, [logits], target)

    def job(loss_of: Callable[..., Tensor]) -> Job:
        if backward:
            return checked_step(loss_of, [logits], target, expected)
        torch.testing.assert_close(loss_of(logits, target), expected[0])
        return lambda: loss_of(logits, target)

    contenders = [
        Contender("peer", "eager", job(F.cross_entropy)),
        Contender("pyutils", "cross_entropy", job(cross_entropy)),
    ]
    workload = f"{shape[0]} x {shape[1]}, no smoothing" + ("" if backward else ", forward only")
    compare(benchmark, "Loss", workload, contenders, rounds=45)


@pytest.mark.parametrize(
    ("rows", "classes", "over_eager", "over_compiled"),
    [(256, 1000, 1.5, None), (1024, 21843, None, 2)],
)
def test_probabilities(
    benchmark: BenchmarkFixture,
    rows: int,
    classes: int,
    over_eager: float | None,
    over_compiled: float | None,
) -> None:
    """Mixup's targets hold the smoothing already."""
    timm_loss = pytest.importorskip("timm.loss").SoftTargetCrossEntropy()
    logits = torch.randn(rows, classes, requires_grad=True)
    target = torch.randn(rows, classes).softmax(1)
    expected = in_float32(F.cross_entropy, [logits], target)
    torch.compiler.reset()
    compiled_loss = torch.compile(lambda x, q: F.cross_entropy(x, q), dynamic=False)
    eager, compiled, timm, ours = (
        checked_step(loss_of, [logits], target, expected)
        for loss_of in (F.cross_entropy, compiled_loss, timm_loss, cross_entropy)
    )
    data, out = logits.detach(), torch.zeros_like(logits)

    def floor() -> None:
        data.sum(), target.sum(), torch.sub(data, target, out=out)

    contenders = [
        Contender("peer", "eager", eager, over_eager),
        Contender("peer", "compiled", compiled, over_compiled),
        Contender("peer", "timm's SoftTargetCrossEntropy", timm),
        Contender("pyutils", "cross_entropy", ours),
        Contender("floor", "two sums and sub", floor),
    ]
    workload = f"{rows} x {classes}, probability targets"
    compare(benchmark, "Loss", workload, contenders, memory_on="cpu")


def test_token_stats(benchmark: BenchmarkFixture) -> None:
    rows, classes = 1024, 32000
    logits = torch.randn(rows, classes, requires_grad=True)
    target = torch.randint(classes, (rows,))

    def plain_stats(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        log_probs = logits.log_softmax(-1)
        log_prob = log_probs.gather(-1, target.unsqueeze(-1)).squeeze(-1)
        return log_prob, -(log_probs.exp() * log_probs).sum(-1), logits.argmax(-1)

    def with_bonus(stats_of: Callable[..., tuple[Tensor, ...]]) -> Callable[..., Tensor]:
        def loss_of(logits: Tensor, target: Tensor) -> Tensor:
            log_prob, entropy, _ = stats_of(logits, target)
            return -(log_prob + 0.1 * entropy).mean()

        return loss_of

    assert torch.equal(token_stats(logits, target).prediction, logits.argmax(-1))
    expected = in_float32(with_bonus(plain_stats), [logits], target)
    torch.compiler.reset()
    eager, compiled, ours = (
        checked_step(with_bonus(stats_of), [logits], target, expected)
        for stats_of in (plain_stats, torch.compile(plain_stats, dynamic=False), token_stats)
    )
    loss_alone = in_float32(F.cross_entropy, [logits], target)
    floor = checked_step(cross_entropy, [logits], target, loss_alone)
    contenders = [
        Contender("peer", "eager", eager),
        Contender("peer", "compiled", compiled, 4),
        Contender("pyutils", "token_stats", ours),
        Contender("floor", "pyutils.cross_entropy", floor, 1 / 1.6),
    ]
    workload = f"{rows} x {classes}, log-probabilities, entropy and argmax"
    compare(benchmark, "Loss", workload, contenders, rounds=9, memory_on="cpu")


def with_setting(name: str, value: object, function: Callable[..., Any]) -> Callable[..., Any]:
    """``function``, called while an attribute of ``native`` has another value."""

    def run(*arguments: object) -> object:
        usual = getattr(native, name)
        setattr(native, name, value)
        try:
            return function(*arguments)
        finally:
            setattr(native, name, usual)

    return run


def test_direct_binding(benchmark: BenchmarkFixture) -> None:
    """What a small call gains by going round the dispatcher."""
    logits, target = torch.randn(128, 10, requires_grad=True), torch.randint(10, (128,))
    expected = in_float32(torch_loss, [logits], target)
    step = checked_step(LabelSmoothingCrossEntropy(SMOOTHING), [logits], target, expected)
    direct, through_op = (
        with_setting("shortcuts", native.shortcuts._replace(direct_calls=is_on), step)
        for is_on in (True, False)
    )
    contenders = [
        Contender("peer", "through the op", through_op, 1.2),
        Contender("pyutils", "direct binding", direct),
    ]
    compare(benchmark, "Loss", "128 x 10, the direct binding", contenders, rounds=25)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("indices", torch.float32), ("indices", torch.bfloat16), ("probabilities", torch.float32)],
    ids=str,
)
def test_fallback(benchmark: BenchmarkFixture, kind: str, dtype: torch.dtype) -> None:
    logits = torch.randn(512, 32000, dtype=dtype, requires_grad=True)
    scores = torch.randn_like(logits)
    target = scores.argmax(1) if kind == "indices" else scores.softmax(1)
    expected = in_float32(torch_loss, [logits], target)
    criterion = LabelSmoothingCrossEntropy(SMOOTHING)
    eager, ours = (
        checked_step(loss_of, [logits], target, expected)
        for loss_of in (torch_loss, with_setting("backend", "python", criterion))
    )
    contenders = [Contender("peer", "eager", eager, 0.9), Contender("pyutils", "fallback", ours)]
    workload = f"{sized(logits.shape, dtype)}, {kind}, with no kernels"
    compare(benchmark, "Loss", workload, contenders, rounds=7, memory_on="cpu")
