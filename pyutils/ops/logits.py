"""What the ops over rows of logits share. Classes are last."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyutils.ops import autograd

# The values are torch's. They travel as integers, since the stable ABI leaks string arguments.
NONE, MEAN, SUM = 0, 1, 2


class Weights(NamedTuple):
    """A loss's optional tensors, each in the accumulator dtype."""

    classes: Tensor | None
    tokens: Tensor | None
    normalizer: Tensor | None


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def apply_softcap(logits: Tensor, softcap: float) -> Tensor:
    """The logits in the accumulator dtype, capped unless ``softcap`` is 0."""
    logits = logits.to(accumulator(logits.dtype))
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def weighted(values: Tensor, weight: Tensor | None) -> Tensor:
    return values if weight is None else values * weight


def denominator(shares: Tensor, weights: Weights) -> Tensor:
    """What a mean divides by, given each row's share of it before token weights."""
    total = weighted(shares, weights.tokens).sum()
    if weights.normalizer is None:
        return total
    # A batch of padding has a token count of 0, and must add nothing to a running loss.
    return torch.where((weights.normalizer == 0) & (total == 0), 1, weights.normalizer)


def reduce(losses: Tensor, shares: Tensor, weights: Weights, reduction: int) -> Tensor:
    """Apply the token weights and the reduction to losses that are 0 where a row does not count."""
    losses = weighted(losses, weights.tokens)
    if reduction == MEAN:
        return losses.sum() / denominator(shares, weights)
    return losses.sum() if reduction == SUM else losses


def check_targets(target: Tensor, classes: int, ignore_index: int) -> None:
    """Raise as the CPU kernels do, if the targets can be read with no wait for a device."""
    if not (target.is_cpu and autograd.is_ordinary(target)):
        return
    wrong = ((target < 0) | (target >= classes)) & (target != ignore_index)
    if wrong.any():
        position = int(wrong.flatten().nonzero()[0])
        raise IndexError(
            f"target {int(target.flatten()[position])} at position {position} is out of bounds "
            f"for {classes} classes (ignore_index is {ignore_index})"
        )


def as_indices(target: Tensor, classes: int, ignore_index: int) -> Tensor:
    """``target`` for a look-up: 0 where it is ignored, and out of range where it is wrong."""
    check_targets(target, classes, ignore_index)
    # Indexing, and any compiled look-up, would count a negative id from the end.
    return torch.where(target == ignore_index, 0, torch.where(target < 0, classes, target))


def as_rows(logits: Tensor) -> Tensor:
    """The logits with two or three dimensions, as the ops take them.

    It is a view if the rows have at most one break in their spacing, as slices and images do.
    """
    if logits.dim() <= 3:
        return logits.unsqueeze(0) if logits.dim() == 1 else logits
    split, inner_reach = 1, None
    for dim in range(logits.dim() - 2, -1, -1):
        if logits.shape[dim] == 1:
            continue
        if inner_reach is not None and logits.stride(dim) != inner_reach:
            split = dim + 1
            break
        inner_reach = logits.stride(dim) * logits.shape[dim]
    return logits.flatten(split, -2).flatten(0, split - 1)
