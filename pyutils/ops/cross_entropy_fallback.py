"""Cross-entropy by torch's own ``log_softmax`` and ``nll_loss``, which autograd differentiates.

Classes are last. A floating-point target holds probabilities, and any other holds class indices.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyutils.ops.autograd import has_derivative, is_learned, is_ordinary, savable
from pyutils.ops.logits import Weights, accumulator, apply_softcap, as_indices, reduce, weighted

REDUCTIONS = ("none", "mean", "sum")  # in the order of their codes


class Options(NamedTuple):
    ignore_index: int
    reduction: int
    smoothing: float
    z_loss: float
    softcap: float  # 0 for none
    skip_masked: bool = False


def _not_ignored(target: Tensor, options: Options) -> Tensor:
    if target.is_floating_point():
        return target.new_ones(target.shape[:-1], dtype=torch.bool)
    return target != options.ignore_index


def counted_rows(target: Tensor, weights: Weights, options: Options) -> Tensor:
    counted, tokens = _not_ignored(target, options), weights.tokens
    return counted if tokens is None or has_derivative(tokens) else counted & (tokens != 0)


def mean_shares(target: Tensor, weights: Weights, options: Options, dtype: torch.dtype) -> Tensor:
    """Each row's share of a mean before token weights: its target's class weight, 1 or 0."""
    counted = _not_ignored(target, options)
    if weights.classes is None or target.is_floating_point():
        return counted.to(accumulator(dtype))
    ids = as_indices(target, len(weights.classes), options.ignore_index)
    # Not by a 0-d index, which vmap cannot batch.
    return torch.where(counted, weights.classes[ids.unsqueeze(-1)].squeeze(-1), 0)


def loss(
    logits: Tensor, target: Tensor, weights: Weights, options: Options, narrow: bool = False
) -> Tensor:
    """The loss in the accumulator dtype. ``narrow`` allows torch's 16-bit log-probabilities."""
    shape, classes, dtype = logits.shape[:-1], logits.shape[-1], accumulator(logits.dtype)
    ignore_index, reduction, smoothing, z_loss, softcap, skip_masked = options
    has_indices = not target.is_floating_point()
    is_eager = is_ordinary(logits, target, *weights) and not is_learned(weights.classes, target)
    can_read = is_eager and logits.is_cpu  # values, with no wait for a device
    is_image = logits.dim() > 2 and logits.movedim(-1, 1).is_contiguous()

    def classes_second(values: Tensor) -> Tensor:
        return values.movedim(-1, 1) if is_image else values.reshape(-1, classes)

    def sum_classes(values: Tensor) -> Tensor:
        return weighted(values.movedim(1, -1), weights.classes).sum(-1).reshape(shape).to(dtype)

    def skipped() -> Tensor:
        return ~counted_rows(target, weights, options).unsqueeze(-1)

    # A NaN in a row that does not count must stay out of the gradients.
    may_skip = has_indices or weights.tokens is not None
    if is_eager:
        logits, target = logits.view_as(logits), savable(target)
    elif may_skip:
        logits = logits.masked_fill(skipped(), 0)
        target = target if has_indices else target.masked_fill(skipped(), 0)
    capped = classes_second(apply_softcap(logits, softcap) if softcap or z_loss else logits)
    if logits.dtype == torch.float16 and (smoothing or not has_indices):
        narrow = False  # a row's sum would overflow, and each class's gradient underflow
    log_probs = capped.log_softmax(1, dtype=None if narrow else dtype)
    may_skip = may_skip and is_eager and is_learned(logits)
    if may_skip and not (can_read and has_indices and log_probs[:, 0].sum().isfinite()):
        mask = skipped()  # One pass in place, where masking the logits makes two copies.
        logits.register_hook(lambda grad: None if grad is None else grad.masked_fill_(mask, 0))

    if has_indices:
        ids = target if is_image else target.reshape(-1)
        has_extras = smoothing or z_loss or log_probs.dtype != dtype
        if is_eager and not has_extras and weights.tokens is None and weights.normalizer is None:
            how = REDUCTIONS[reduction]
            result = F.nll_loss(log_probs, ids, weights.classes, None, ignore_index, None, how)
            return result.view(shape) if how == "none" else result
    shares = mean_shares(target, weights, options, dtype)
    if has_indices:
        nll = F.nll_loss(log_probs, ids, ignore_index=ignore_index, reduction="none")
        losses = nll.view(shape) * shares
    else:
        wanted = classes_second(target)
        if not (can_read and (losses := -sum_classes(wanted * log_probs)).isfinite().all()):
            # A class that is masked out, and that the target does not ask for, costs nothing.
            is_free = (wanted == 0) & log_probs.isneginf()
            losses = -sum_classes(wanted * log_probs.masked_fill(is_free, 0))
    if smoothing and skip_masked:
        masked = logits.isneginf()
        spread = sum_classes(log_probs.masked_fill(classes_second(masked), 0))
        losses = (1 - smoothing) * losses - smoothing * spread / (~masked).sum(-1).clamp(min=1)
    elif smoothing:
        losses = (1 - smoothing) * losses - smoothing / classes * sum_classes(log_probs)
    if z_loss:
        losses = losses + z_loss * capped.logsumexp(1).view(shape).square()
    losses = torch.where(counted_rows(target, weights, options), losses, 0)
    return reduce(losses, shares, weights, reduction)
