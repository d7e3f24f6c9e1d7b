from collections.abc import Callable
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

from benchmarks.gpu.timing import DEVICE, REHEARSAL, compiled, cuda_events, measure
from benchmarks.harness import Contender, Job
from benchmarks.losses import SMOOTHING, checked_step, matmuls, random_head, sized
from pyutils import linear_cross_entropy, linear_distillation_loss
from support.distillation import textbook_losses

Loss = Callable[..., Tensor]

# As a GradScaler would apply. Without it, float16 loses most of the logits' gradient.
LOSS_SCALE = 2.0**16


def make_head(shape: tuple[int, int, int], dtype: torch.dtype) -> list[Tensor]:
    return random_head((shape[0] // 256, 16, 500) if REHEARSAL else shape, dtype, DEVICE)


def theirs(features: Tensor, head: Tensor, target: Tensor) -> Tensor:
    logits = F.linear(features, head)
    # As under autocast: a float16 sum over these rows would overflow.
    logits = logits.float() if logits.dtype == torch.float16 else logits
    return LOSS_SCALE * F.cross_entropy(logits, target, label_smoothing=SMOOTHING)


def ours(features: Tensor, head: Tensor, target: Tensor) -> Tensor:
    options = {"label_smoothing": SMOOTHING, "dtype": torch.float32}
    return LOSS_SCALE * linear_cross_entropy(features, head, target, **options)


def expected_in_blocks(loss_of: Loss, student: list[Tensor], target: Tensor) -> list[Tensor]:
    """The float32 logits of every token, with torch's temporaries, would not fit in 80 GB."""
    features, head = (x.detach().float().requires_grad_(x.requires_grad) for x in student)
    total = features.new_zeros(())
    for block, block_target in zip(features.split(2048), target.split(2048), strict=True):
        share = loss_of(block, head, block_target) * (len(block) / len(features))
        share.backward()
        total += share.detach()
    return [total, *(leaf.grad for leaf in (features, head) if leaf.requires_grad)]


@pytest.mark.parametrize(
    ("shape", "dtype", "is_frozen"),
    [
        ((2048, 4096, 128256), torch.bfloat16, False),
        ((8192, 4096, 128256), torch.bfloat16, False),
        ((32768, 4096, 128256), torch.bfloat16, False),
        ((8192, 4096, 128256), torch.bfloat16, True),
        ((8192, 4096, 128256), torch.float16, False),
        ((16384, 768, 50257), torch.bfloat16, False),
    ],
    ids=["2048", "8192", "32768", "frozen", "float16", "narrow"],
)
def test_linear_loss(
    benchmark: BenchmarkFixture, shape: tuple[int, int, int], dtype: torch.dtype, is_frozen: bool
) -> None:
    features, head = make_head(shape, dtype)
    features.requires_grad_(), head.requires_grad_(not is_frozen)
    target = torch.randint(len(head), features.shape[:1], device=DEVICE)
    expected = expected_in_blocks(theirs, [features, head], target)

    def step(loss_of: Loss) -> Job:
        leaves = [features] if is_frozen else [features, head]
        return checked_step(lambda *_: loss_of(features, head, target), leaves, None, expected)

    over_floor = None if dtype == torch.float16 else 1 / 1.15  # float16 takes a fourth matmul
    contenders = [
        Contender("peer", "eager", step(theirs)),
        Contender("peer", "compiled", step(compiled(theirs))),
        Contender("pyutils", "linear_cross_entropy", step(ours)),
        Contender("floor", "its matmuls", matmuls(features, head), over_floor),
    ]
    workload = sized(shape, dtype) + (", frozen" if is_frozen else "")
    measure(benchmark, "Linear + loss", workload, contenders, timer=cuda_events)


def test_linear_distillation(benchmark: BenchmarkFixture) -> None:
    shape = (8192, 4096, 128256)
    student = [tensor.requires_grad_() for tensor in make_head(shape, torch.bfloat16)]
    teacher_features, teacher_head = make_head(shape, torch.bfloat16)

    def eager(features: Tensor, head: Tensor, teacher_features: Tensor) -> Tensor:
        logits = F.linear(features, head), F.linear(teacher_features, teacher_head)
        return textbook_losses(*(each.float() for each in logits), 0.5).mean()

    fused = partial(linear_distillation_loss, teacher_weight=teacher_head, beta=0.5)
    expected = expected_in_blocks(eager, student, teacher_features)
    step = partial(checked_step, leaves=student, target=teacher_features, expected=expected)
    floor = matmuls(*student, teacher_features, teacher_head)
    contenders = [
        Contender("peer", "eager", step(eager)),
        Contender("peer", "compiled", step(compiled(eager))),
        Contender("pyutils", "linear_distillation_loss", step(fused)),
        Contender("floor", "four matmuls", floor, 1 / 1.15),
    ]
    workload = f"{sized(shape, torch.bfloat16)}, JSD"
    measure(benchmark, "Linear + distillation", workload, contenders, timer=cuda_events)
