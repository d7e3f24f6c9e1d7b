"""Cross-entropy in plain torch, with classes last. csrc/common/cross_entropy.h has the maths.

A floating-point target holds probabilities, and any other holds class indices.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyutils.ops.logits import accumulator, apply_softcap

# The values are torch's. They travel as integers, since the stable ABI leaks string arguments.
NONE, MEAN, SUM = 0, 1, 2


class Weights(NamedTuple):
    """The loss's optional tensors, each in the accumulator dtype."""

    classes: Tensor | None
    tokens: Tensor | None
    normalizer: Tensor | None


class Options(NamedTuple):
    ignore_index: int
    reduction: int
    smoothing: float
    z_loss: float
    softcap: float  # 0 for none
    skip_masked: bool = False


def _not_ignored(target: Tensor, options: Options) -> Tensor:
    if target.is_floating_point():
        return torch.ones_like(target[..., 0], dtype=torch.bool)
    return target != options.ignore_index


def counted_rows(target: Tensor, weights: Weights, options: Options) -> Tensor:
    counted = _not_ignored(target, options)
    # A weight that is being learned has a gradient even while it is 0.
    if weights.tokens is not None and not weights.tokens.requires_grad:
        counted = counted & (weights.tokens != 0)
    return counted


def target_weights(
    target: Tensor, weights: Weights, options: Options, dtype: torch.dtype
) -> Tensor:
    """Each row's share of a mean before token weights: its target's class weight, 1 or 0."""
    counted = _not_ignored(target, options)
    if weights.classes is None or target.is_floating_point():
        return counted.to(accumulator(dtype))
    # Not by a 0-d index, which vmap cannot batch.
    of_target = weights.classes[torch.where(counted, target, 0).unsqueeze(-1)].squeeze(-1)
    return torch.where(counted, of_target, 0)


def denominator(shares: Tensor, weights: Weights, options: Options) -> Tensor:
    """What the sum of the losses is divided by, given each row's share before token weights."""
    if options.reduction != MEAN:
        return shares.new_ones(())
    total = (shares if weights.tokens is None else shares * weights.tokens).sum()
    if weights.normalizer is None:
        return total
    # A batch of padding has a token count of 0, and must add nothing to a running loss.
    return torch.where((weights.normalizer == 0) & (total == 0), 1, weights.normalizer)


def reduce(losses: Tensor, divisor: Tensor, options: Options) -> Tensor:
    return losses if options.reduction == NONE else losses.sum() / divisor


def _weighted(values: Tensor, class_weight: Tensor | None) -> Tensor:
    return values if class_weight is None else values * class_weight


def _evaluate(
    logits: Tensor, target: Tensor, weights: Weights, options: Options, for_backward: bool
) -> tuple[Tensor, list[Tensor], Tensor]:
    """The loss, the rows' four coefficients if they are asked for, and the denominator."""
    classes, has_probabilities = logits.shape[-1], target.is_floating_point()
    counted = counted_rows(target, weights, options)
    # Masking the losses alone would let a NaN in a row that does not count into the gradient.
    if weights.tokens is not None or not has_probabilities:
        logits = torch.where(counted.unsqueeze(-1), logits, 0)
    capped = apply_softcap(logits, options.softcap)
    log_probs = capped.log_softmax(-1)
    shares = target_weights(target, weights, options, logits.dtype)
    confidence = 1 - options.smoothing

    if has_probabilities:
        wanted = target if weights.tokens is None else torch.where(counted.unsqueeze(-1), target, 0)
        wanted = _weighted(wanted.to(capped.dtype), weights.classes) * confidence
        # A class that is masked out, and that the target does not ask for, costs nothing.
        losses = -(wanted * log_probs.masked_fill((wanted == 0) & log_probs.isneginf(), 0)).sum(-1)
    else:
        nll = F.nll_loss(
            log_probs.reshape(-1, classes),
            target.reshape(-1),
            ignore_index=options.ignore_index,
            reduction="none",
        ).view(target.shape)
        losses = confidence * shares * nll

    uniform: Tensor | float = options.smoothing / classes
    softmax_share = torch.zeros_like(losses)
    if options.smoothing:
        spread = log_probs
        total_weight = classes if weights.classes is None else weights.classes.sum()
        if options.skip_masked:
            masked = logits.isneginf()
            kept, spread = (~masked).to(capped.dtype), log_probs.masked_fill(masked, 0)
            uniform = options.smoothing / kept.sum(-1).clamp(min=1)
            total_weight = _weighted(kept, weights.classes).sum(-1)
        losses = losses - uniform * _weighted(spread, weights.classes).sum(-1)
        softmax_share = softmax_share + uniform * total_weight
    if options.z_loss:
        lse = capped.logsumexp(-1)
        losses = losses + options.z_loss * lse.square()
        softmax_share = softmax_share + 2 * options.z_loss * lse

    scale = counted.to(losses.dtype)
    if weights.tokens is not None:
        scale = scale * weights.tokens
    divisor = denominator(shares, weights, options)
    loss = reduce(torch.where(counted, losses * scale, 0), divisor, options)
    if not for_backward:
        return loss, [], divisor

    with torch.no_grad():
        if has_probabilities:
            hard_share, at_target = wanted.sum(-1), -confidence * shares
        else:
            hard_share = confidence * shares
            smoothed = torch.where(nll.isposinf(), 0, shares) if options.skip_masked else shares
            at_target = hard_share * (-nll).expm1() + softmax_share * (-nll).exp()
            at_target = at_target - uniform * smoothed
        softmax = (hard_share + softmax_share) * log_probs.amax(-1).exp()
        scaled = [torch.where(counted, x * scale, 0) for x in (softmax, uniform, at_target)]
        return loss, [capped.amax(-1), *scaled], divisor


def loss(logits: Tensor, target: Tensor, weights: Weights, options: Options) -> Tensor:
    """The loss, which autograd can differentiate with respect to every floating-point tensor."""
    return _evaluate(logits, target, weights, options, for_backward=False)[0]


def forward(
    logits: Tensor, target: Tensor, weights: Weights, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    """The op's results: the loss, and the coefficients and denominator for ``backward_``."""
    result, coefficients, divisor = _evaluate(logits, target, weights, options, for_backward=True)
    return result, torch.stack([values.flatten() for values in coefficients]), divisor


def backward_(
    grad_logits: Tensor,
    logits: Tensor | None,
    grad_loss: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    coefficients: Tensor,
    divisor: Tensor,
    softcap: float,
    skip_masked: bool = False,
) -> None:
    """Fill ``grad_logits``. With no ``logits`` given, it holds them on entry."""
    logits = grad_logits if logits is None else logits
    capped = apply_softcap(logits, softcap)
    coefficients = coefficients.reshape(4, *logits.shape[:-1], 1)
    softmax, uniform, at_target = coefficients[1:] * (grad_loss / divisor).unsqueeze(-1)
    grad = (capped - coefficients[0]).exp_().mul_(softmax)
    smoothing = _weighted(uniform, class_weight)
    grad -= torch.where(logits.isneginf(), 0, smoothing) if skip_masked else smoothing
    if target.is_floating_point():
        grad.addcmul_(_weighted(target, class_weight), at_target)
    else:
        grad.scatter_(-1, target.clamp(0, grad.shape[-1] - 1).unsqueeze(-1), at_target)
    if softcap:
        grad *= 1 - (capped / softcap).square()
    grad_logits.copy_(grad.masked_fill_((coefficients[1:] == 0).all(0), 0))
