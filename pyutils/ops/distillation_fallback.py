"""Distillation in torch's own operations. csrc/common/distillation.h has the maths."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyutils.ops.logits import accumulator, apply_softcap

SAVED_FIELDS = 6  # for each row; the first is 0 only if the row is skipped


class DistillationOptions(NamedTuple):
    beta: float
    temperature: float
    teacher_temperature: float
    softcap: float  # 0 for none
    teacher_softcap: float


def _log_probs(capped: Tensor, temperature: float) -> Tensor:
    # Subtracting first keeps the digits of logits that are far from zero.
    return ((capped - capped.detach().amax(-1, keepdim=True)) / temperature).log_softmax(-1)


def _times(probs: Tensor, log_ratio: Tensor) -> Tensor:
    return probs * log_ratio.masked_fill(probs == 0, 0)


def differentiable(
    logits: Tensor, teacher: Tensor, weight: Tensor | None, options: DistillationOptions
) -> Tensor:
    """The losses by the textbook formula, which autograd can differentiate to any order."""
    if weight is not None:  # Masking the losses would let a skipped row's NaN into the gradient.
        logits, teacher = (torch.where(weight.unsqueeze(-1) != 0, x, 0) for x in (logits, teacher))
    student, beta = apply_softcap(logits, options.softcap), options.beta
    teacher = apply_softcap(teacher.to(student.dtype), options.teacher_softcap)
    log_p = _log_probs(student, options.temperature)
    log_t = _log_probs(teacher, options.teacher_temperature)
    if beta in (0, 1):
        first, second = (log_p, log_t) if beta else (log_t, log_p)
        return _times(first.exp(), first - second).sum(-1)
    log_p, log_t = (x.clamp(min=torch.finfo(x.dtype).min) for x in (log_p, log_t))
    log_m = torch.logaddexp(log_p + math.log1p(-beta), log_t + math.log(beta))
    return torch.lerp(*(_times(x.exp(), x - log_m).sum(-1) for x in (log_p, log_t)), beta)


def _evaluate(logits: Tensor, teacher: Tensor, options: DistillationOptions) -> list[Tensor]:
    """The losses and their gradient, from the logits' differences as in the kernels."""
    beta, temperature, teacher_temperature, softcap, teacher_softcap = options
    student = apply_softcap(logits, softcap)
    teacher = apply_softcap(teacher.to(student.dtype), teacher_softcap)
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
        to_p = (ratio.neg().expm1_() * beta).log1p_().neg_()  # log(p / M), which overflows if p ≪ t
        to_t = (ratio.expm1() * (1 - beta)).log1p_().neg_()
        far_p, far_t = (x.div(torch.lerp(p, t, beta)).log_() for x in (p, t))
        is_near = ratio.abs() < 1
        to_p, to_t = torch.where(is_near, to_p, far_p), torch.where(is_near, to_t, far_t)
        student_kl = _times(p, to_p).sub_(difference, alpha=beta).sum(-1)
        teacher_kl = _times(t, to_t).add_(difference, alpha=1 - beta).sum(-1)
        losses = torch.lerp(student_kl, teacher_kl, beta)
        grad = _times(p, to_p - student_kl.unsqueeze(-1)).mul_(1 - beta)
    if softcap:
        grad *= 1 - (student / softcap).square()
    return [losses.clamp(min=0), grad.div_(temperature)]


def _in_chunks(*tensors: Tensor) -> "zip[tuple[Tensor, ...]]":
    """Some rows of each at a time, to bound the temporaries. The first is (..., classes)."""
    logits = tensors[0]
    count = 1 + logits.numel() // (2**19 if logits.is_cpu else 2**25)
    dim = 1 if logits.dim() == 3 and logits.shape[1] > logits.shape[0] else 0
    return zip(*(tensor.chunk(count, dim) for tensor in tensors), strict=True)


def forward(
    logits: Tensor, teacher: Tensor, weight: Tensor | None, *options: float
) -> tuple[Tensor, Tensor]:
    losses = logits.new_empty(logits.shape[:-1], dtype=accumulator(logits.dtype))
    for student_rows, teacher_rows, out in _in_chunks(logits, teacher, losses):
        out.copy_(_evaluate(student_rows, teacher_rows, DistillationOptions(*options))[0])
    saved = losses.new_ones(*losses.shape, SAVED_FIELDS)
    if weight is not None:
        losses.masked_fill_(weight == 0, 0)
        saved.masked_fill_((weight == 0).unsqueeze(-1), 0)
    return losses, saved


def backward_(
    grad: Tensor, logits: Tensor | None, teacher: Tensor, scale: Tensor, saved: Tensor, *rest: float
) -> None:
    scale = scale.masked_fill(saved[..., 0] == 0, 0).unsqueeze(-1)
    tensors = (grad, grad if logits is None else logits, teacher, scale)
    for out, student_rows, teacher_rows, by in _in_chunks(*tensors):
        _, unscaled = _evaluate(student_rows, teacher_rows, DistillationOptions(*rest))
        out.copy_(unscaled.mul_(by).masked_fill_(by == 0, 0))
