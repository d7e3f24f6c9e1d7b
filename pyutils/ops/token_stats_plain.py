"""Token statistics in plain torch, with classes last. csrc/common/token_stats.h has the maths.

The target is int64, with a last dimension that holds each row's ids.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pyutils.ops import autograd
from pyutils.ops.logits import apply_softcap, check_targets

SAVED_ROW_FIELDS = 3


class StatsOptions(NamedTuple):
    ignore_index: int
    temperature: float
    softcap: float  # 0 for none


def forward(
    logits: Tensor, target: Tensor, options: StatsOptions
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The op's results. Autograd can differentiate the log-probabilities and the entropy."""
    if target.is_cpu and autograd.allows_own_backward(target):
        check_targets(target, logits.shape[-1], options.ignore_index)
    wanted = target != options.ignore_index
    counted, ids = wanted.any(-1), torch.where(wanted, target, 0)
    # Masking the results alone would let a NaN in a row that does not count into the gradient.
    logits = torch.where(counted.unsqueeze(-1), logits, 0)
    capped = apply_softcap(logits, options.softcap)
    largest = capped.detach().amax(-1, keepdim=True)
    # Subtracting first keeps the digits of logits that are far from zero.
    scaled = capped if options.temperature == 1 else (capped - largest) / options.temperature
    log_probs = scaled.log_softmax(-1)
    log_prob = torch.where(wanted, log_probs.gather(-1, ids), 0)
    entropy = -(log_probs.exp() * log_probs.masked_fill(log_probs.isneginf(), 0)).sum(-1)
    entropy = torch.where(counted, entropy, 0)

    logits, log_total = logits.detach(), -log_probs.detach().amax(-1)
    prediction = torch.where(counted, logits.argmax(-1), -1)
    of_rows = torch.stack(
        [largest.squeeze(-1), (-log_total).exp(), log_total - entropy.detach()], -1
    )
    of_targets = torch.where(wanted, logits.gather(-1, ids), 0).to(of_rows.dtype)
    saved = torch.cat([torch.where(counted.unsqueeze(-1), of_rows, 0), of_targets], -1)
    return log_prob, entropy, prediction, saved.reshape(-1, saved.shape[-1]).T


def backward_(
    grad_logits: Tensor,
    logits: Tensor | None,
    grad_log_prob: Tensor | None,
    grad_entropy: Tensor | None,
    target: Tensor,
    saved: Tensor,
    options: StatsOptions,
) -> None:
    """Fill ``grad_logits``. With no ``logits`` given, it holds them on entry."""
    capped = apply_softcap(grad_logits if logits is None else logits, options.softcap)
    of_rows = saved[:SAVED_ROW_FIELDS].reshape(SAVED_ROW_FIELDS, *capped.shape[:-1], 1)
    largest, inverse_total, mean = of_rows
    distance = (capped - largest).div_(options.temperature).clamp_(min=torch.finfo(torch.float).min)
    probs = distance.exp().mul_(inverse_total)
    if grad_entropy is None:
        grad = distance.zero_()
    else:
        grad = distance.sub_(mean).mul_(probs).mul_(-grad_entropy.unsqueeze(-1))
    if grad_log_prob is not None:
        wanted = target != options.ignore_index
        upstream = torch.where(wanted, grad_log_prob, 0)
        grad.addcmul_(probs, upstream.sum(-1, keepdim=True), value=-1)
        grad.scatter_add_(-1, torch.where(wanted, target, 0), upstream)
    grad /= options.temperature
    if options.softcap:
        grad *= 1 - (capped / options.softcap).square()
    grad_logits.copy_(grad.masked_fill_(inverse_total == 0, 0))
