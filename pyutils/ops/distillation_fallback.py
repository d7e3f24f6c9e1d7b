"""Distillation in torch's own operations. csrc/common/distillation.h has the maths."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyutils.ops import autograd
from pyutils.ops.logits import accumulator, apply_softcap


class DistillationOptions(NamedTuple):
    beta: float
    temperature: float
    teacher_temperature: float
    softcap: float  # 0 for none
    teacher_softcap: float


def losses(
    logits: Tensor, teacher: Tensor, weight: Tensor | None, options: DistillationOptions
) -> Tensor:
    if autograd.is_ordinary(logits, teacher, weight):
        return _FromDifferences.apply(logits, teacher, weight, options)
    return _textbook(logits, teacher, weight, options)


def differentiate(
    logits: Tensor, teacher: Tensor, weight: Tensor | None, options: Any, grad_losses: Tensor
) -> Tensor:
    function = partial(_textbook, teacher=teacher, weight=weight, options=options)
    return autograd.differentiate(function, [logits], grad_losses)[0]


def _cap(logits: Tensor, softcap: float) -> Tensor:
    """A masked class stays masked."""
    capped = apply_softcap(logits, softcap)
    return capped.masked_fill(logits.isneginf(), -math.inf) if softcap else capped


def _log_probs(capped: Tensor, temperature: float) -> Tensor:
    # Subtracting first keeps the digits of logits that are far from zero.
    scaled = (capped - capped.detach().amax(-1, keepdim=True)) / temperature
    # `log_softmax` adds up a long row less accurately than `sum` does.
    return scaled - scaled.exp().sum(-1, keepdim=True).log()


def _times(probs: Tensor, log_ratio: Tensor) -> Tensor:
    return probs * log_ratio.masked_fill(probs == 0, 0)


def _textbook(
    logits: Tensor, teacher: Tensor, weight: Tensor | None, options: DistillationOptions
) -> Tensor:
    """The losses by the textbook formula, which autograd can differentiate to any order."""
    if weight is not None:  # Masking the losses would let a skipped row's NaN into the gradient.
        logits, teacher = (torch.where(weight.unsqueeze(-1) != 0, x, 0) for x in (logits, teacher))
    student, beta = _cap(logits, options.softcap), options.beta
    teacher = _cap(teacher.to(student.dtype), options.teacher_softcap)
    log_p = _log_probs(student, options.temperature)
    log_t = _log_probs(teacher, options.teacher_temperature)
    if beta in (0, 1):
        first, second = (log_p, log_t) if beta else (log_t, log_p)
        return _times(first.exp(), first - second).sum(-1)
    log_p, log_t = (x.clamp(min=torch.finfo(x.dtype).min) for x in (log_p, log_t))
    log_m = torch.logaddexp(log_p + math.log1p(-beta), log_t + math.log(beta))
    student_kl, teacher_kl = (_times(x.exp(), x - log_m).sum(-1) for x in (log_p, log_t))
    return (1 - beta) * student_kl + beta * teacher_kl


def _evaluate(logits: Tensor, teacher: Tensor, options: DistillationOptions) -> list[Tensor]:
    """The losses and their gradient, from the logits' differences as in the kernels."""
    beta, temperature, teacher_temperature, softcap, teacher_softcap = options
    student = _cap(logits, softcap)
    teacher = _cap(teacher.to(student.dtype), teacher_softcap)
    log_p, log_t = _log_probs(student, temperature), _log_probs(teacher, teacher_temperature)
    ratio = log_p - log_t
    if temperature == teacher_temperature:
        gap = student.amax(-1, keepdim=True) - teacher.amax(-1, keepdim=True)
        shift = log_p.amax(-1, keepdim=True) - log_t.amax(-1, keepdim=True)
        close = (student - teacher).sub_(gap).div_(temperature).add_(shift)
        ratio = torch.where(gap.abs() <= temperature, close, ratio)
    p, t = log_p.exp_(), log_t.exp_()
    ratio.nan_to_num_(0, math.inf, -math.inf)

    def subtract() -> Tensor:
        return ratio.abs().neg_().expm1_().copysign_(ratio).mul_(torch.maximum(p, t))

    ratio -= subtract().sum(-1, keepdim=True)  # the rounding error of the two normalisers
    difference = subtract()
    if beta == 0:
        losses, grad = (difference - _times(t, ratio)).sum(-1), difference
    elif beta == 1:
        losses = (_times(p, ratio) - difference).sum(-1)
        grad = _times(p, ratio - losses.unsqueeze(-1))
    else:
        # log(M / max(p, t)), from the share that the smaller of the two has in M.
        share = max(beta, torch.finfo(ratio.dtype).tiny)
        shares = ratio.new_tensor(share), ratio.new_tensor(1 - beta)
        smaller, larger = (torch.where(ratio > 0, *pair) for pair in (shares, shares[::-1]))
        below = ratio.abs().neg_()
        excess = below.expm1().mul_(smaller)
        far = below.exp_().mul_(smaller).add_(larger).log_()
        log_m = torch.where(excess > -0.5, excess.log1p(), far)
        to_p, to_t = (x.clamp(max=0).sub_(log_m) for x in (ratio, -ratio))
        # With a share near 0, M is next to one side, whose log has cancelled.
        for log, rest, away in ((to_p, beta, -ratio), (to_t, 1 - beta, ratio)):
            if rest < 0.1:
                torch.where(away < 80, away.expm1().mul_(rest).log1p_().neg_(), log, out=log)
        student_kl = _times(p, to_p).sub_(difference, alpha=beta).sum(-1)
        teacher_kl = _times(t, to_t).add_(difference, alpha=1 - beta).sum(-1)
        losses = (1 - beta) * student_kl + beta * teacher_kl
        grad = _times(p, to_p - student_kl.unsqueeze(-1)).mul_(1 - beta)
    if softcap:
        grad *= 1 - (student / softcap).clamp(min=-1).square()
    return [losses.clamp(min=0), grad.div_(temperature)]


class _FromDifferences(torch.autograd.Function):
    """Autograd would subtract two softmaxes, and lose the gradient of nearly equal logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, teacher: Tensor, weight: Any, options: Any) -> Tensor:
        grad = logits.new_empty(logits.shape, dtype=accumulator(logits.dtype))
        losses = grad.new_empty(logits.shape[:-1])
        # Some rows at a time, to bound the temporaries.
        count = 1 + logits.numel() // (2**19 if logits.is_cpu else 2**25)
        flat = (x.reshape(losses.numel(), x.shape[-1]) for x in (logits, teacher, grad))
        parts = (x.chunk(count) for x in (*flat, losses.view(-1)))
        for student_part, teacher_part, grad_part, loss_part in zip(*parts, strict=True):
            loss_part[:], grad_part[:] = _evaluate(student_part, teacher_part, options)
        ctx.save_for_backward(*map(autograd.savable, (logits, teacher, weight)), grad)
        ctx.options = options
        return losses if weight is None else losses.masked_fill_(weight == 0, 0)

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        logits, teacher, weight, unscaled = ctx.saved_tensors
        if autograd.wants_differentiable_backward(grad_losses):
            grad = differentiate(logits, teacher, weight, ctx.options, grad_losses)
        else:
            scale = grad_losses if weight is None else grad_losses.masked_fill(weight == 0, 0)
            grad = torch.mul(unscaled, scale.unsqueeze(-1), out=torch.empty_like(logits))
            grad.masked_fill_(scale.unsqueeze(-1) == 0, 0)  # a skipped row may hold NaN
        return autograd.for_first_input(ctx, grad)
