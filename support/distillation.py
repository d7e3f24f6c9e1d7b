"""Distillation as people write it in eager torch, and as TRL does."""

import math
import warnings
from collections.abc import Callable
from functools import partial

import pytest
import torch
from torch import Tensor


def textbook_losses(
    student: Tensor,
    teacher: Tensor,
    beta: float = 0.0,
    temperature: float = 1.0,
    teacher_temperature: float | None = None,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
) -> Tensor:
    """Each row's divergence, for finite logits."""

    def log_probs(logits: Tensor, cap: float | None, divisor: float) -> Tensor:
        logits = cap * (logits / cap).tanh() if cap else logits
        return (logits if divisor == 1 else logits / divisor).log_softmax(-1)

    def kl(log_a: Tensor, log_b: Tensor) -> Tensor:
        return (log_a.exp() * (log_a - log_b)).sum(-1)

    log_p = log_probs(student, softcap, temperature)
    log_t = log_probs(teacher, teacher_softcap, teacher_temperature or temperature)
    if beta in (0, 1):
        return kl(log_p, log_t) if beta else kl(log_t, log_p)
    log_m = torch.logaddexp(log_p + math.log1p(-beta), log_t + math.log(beta))
    return beta * kl(log_t, log_m) + (1 - beta) * kl(log_p, log_m)


def import_trl_loss() -> Callable[..., Tensor]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TRL calls this trainer experimental
        loss: Callable[..., Tensor] = pytest.importorskip(
            "trl.experimental.gkd"
        ).GKDTrainer.generalized_jsd_loss
    return loss


def checked_steps(
    losses: list[Callable[[Tensor, Tensor], Tensor]], student: Tensor, teacher: Tensor
) -> list[Callable[[], object]]:
    """A forward and backward pass for each loss, whose results must match the first's."""

    def step(loss_of: Callable[[Tensor, Tensor], Tensor]) -> list[Tensor]:
        loss = loss_of(student, teacher)
        return [loss.detach(), *torch.autograd.grad(loss, student)]

    expected, tolerance = step(losses[0]), max(1e-4, 4 * torch.finfo(student.dtype).eps)
    for loss_of in losses[1:]:
        for result, value in zip(step(loss_of), expected, strict=True):
            assert (result - value).float().norm() <= tolerance * value.float().norm()
    return [partial(step, loss_of) for loss_of in losses]
