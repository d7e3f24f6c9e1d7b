"""The losses over DTensor logits, in torch's own operations. Classes are last.

Each rank sums a few terms over its own classes, relative to the row's maximum. The totals for
all rows then reach every rank, and the rest is done as in one process.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from pyutils.loss._shards import Shard
from pyutils.ops.cross_entropy_fallback import Options, counted_rows, mean_shares
from pyutils.ops.logits import Weights, accumulator, apply_softcap, as_indices, reduce, weighted
from pyutils.ops.token_stats_fallback import StatsOptions

Loss = TypeVar("Loss", bound=Callable[..., Any])


def _eager_before_torch_2_14(function: Loss) -> Loss:
    """Older compilers fail on this code, or, in 2.11, drop its gradient without a word."""
    if torch.__version__ >= "2.14":
        return function

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return torch.compiler.disable(function)(*arguments)  # not at import: it loads the compiler

    return cast(Loss, call)


@_eager_before_torch_2_14
def cross_entropy(logits: Tensor, target: Tensor, weights: Weights, options: Options) -> Tensor:
    """The weights are whole, and so is ``target`` unless it holds probabilities."""
    shard = Shard(logits)
    dtype = accumulator(logits.dtype)
    has_indices = not target.is_floating_point()
    if has_indices:
        ids = _checked_ids(target, logits.shape[-1], options.ignore_index)
    # Which rows count, and for how much, does not depend on the values of probabilities.
    labels = target if has_indices else shard.logits.new_empty((*logits.shape[:-1], 1))
    counted = counted_rows(labels, weights, options)
    shares = mean_shares(labels, weights, options, dtype)

    stored = _without_ignored_rows(shard, shard.logits, counted)
    capped = apply_softcap(stored, options.softcap)
    peak = shard.max(_padded_if_empty(capped).amax(-1, keepdim=True))
    shifted = capped - peak[shard.rows]
    class_weight = None if weights.classes is None else shard.part_of_classes(weights.classes)

    def weighted_sum(values: Tensor) -> Tensor:
        return weighted(values, class_weight).sum(-1)

    terms = {"exp": shifted.exp().sum(-1)}
    if has_indices:
        terms["wanted_logit"] = _pick(shard, shifted, ids.unsqueeze(-1)).squeeze(-1)
    else:
        wanted = _without_ignored_rows(shard, shard.part_of_probabilities(target), counted)
        wanted = wanted.to(dtype)
        # A class that is masked out, and that the target does not ask for, costs nothing.
        finite = shifted.masked_fill((wanted == 0) & shifted.isneginf(), 0)
        terms |= {"wanted": weighted_sum(wanted), "wanted_logit": weighted_sum(wanted * finite)}
    if options.smoothing:
        is_spread = (
            ~stored.isneginf() if options.skip_masked else stored.new_ones((), dtype=torch.bool)
        )
        spread = is_spread.to(dtype).expand_as(shifted)
        terms["spread_count"] = spread.sum(-1)
        terms["spread"] = weighted_sum(spread)
        terms["spread_logit"] = weighted_sum(torch.where(is_spread, shifted, 0))
    totals = shard.sum(torch.stack(list(terms.values()), -1))
    total = dict(zip(terms, totals.unbind(-1), strict=True))

    log_sum = total["exp"].log()
    if has_indices:
        losses = shares * (log_sum - total["wanted_logit"])
    else:
        losses = total["wanted"] * log_sum - total["wanted_logit"]
    if options.smoothing:
        uniform = (total["spread"] * log_sum - total["spread_logit"]) / total["spread_count"]
        losses = (1 - options.smoothing) * losses + options.smoothing * uniform
    if options.z_loss:
        losses = losses + options.z_loss * (peak.squeeze(-1) + log_sum).square()
    losses = torch.where(counted, losses, 0)
    return shard.as_dtensor(reduce(losses, shares, weights, options.reduction))


@_eager_before_torch_2_14
def token_stats(
    logits: Tensor, target: Tensor, shape: torch.Size, options: StatsOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """``target`` is whole, with K ids for each row. The log-probabilities get ``shape``."""
    shard = Shard(logits)
    ids = _checked_ids(target, logits.shape[-1], options.ignore_index)
    is_wanted = target != options.ignore_index
    counted = is_wanted.any(-1)

    stored = _without_ignored_rows(shard, shard.logits, counted)
    local_peak, position = _padded_if_empty(stored).detach().max(-1, keepdim=True)
    peak = shard.max(local_peak.to(accumulator(logits.dtype)))
    # The lowest class that holds the peak, as the highest of the negated candidates.
    candidate = torch.where(
        local_peak == peak[shard.rows], position + shard.classes.start, logits.shape[-1] - 1
    )
    prediction = -shard.max(-candidate).squeeze(-1)

    capped_peak = apply_softcap(peak[shard.rows], options.softcap)
    shifted = (apply_softcap(stored, options.softcap) - capped_peak) / options.temperature
    exp = shifted.exp()
    moment = exp * shifted.masked_fill(shifted.isneginf(), 0)
    terms = [exp.sum(-1, keepdim=True), moment.sum(-1, keepdim=True), _pick(shard, shifted, ids)]
    exp_sum, moment_sum, picked = shard.sum(torch.cat(terms, -1)).tensor_split((1, 2), -1)

    log_prob = torch.where(is_wanted, picked - exp_sum.log(), 0)
    entropy = (exp_sum.log() - moment_sum / exp_sum).squeeze(-1)
    return (
        shard.as_dtensor(log_prob.view(shape)),
        shard.as_dtensor(torch.where(counted, entropy, 0)),
        shard.as_dtensor(torch.where(counted, prediction, -1)),
    )


def _checked_ids(target: Tensor, classes: int, ignore_index: int) -> Tensor:
    """``target`` with 0 where it is ignored. Unchecked, an id out of range would add 0."""
    ids = as_indices(target, classes, ignore_index)
    # The look-up asserts on the device, with no wait.
    return torch.arange(classes, device=ids.device).index_select(0, ids.flatten()).view(ids.shape)


def _without_ignored_rows(shard: Shard, values: Tensor, counted: Tensor) -> Tensor:
    # Masking the results alone would let a NaN in an ignored row into the gradient.
    return torch.where(counted[shard.rows].unsqueeze(-1), values, 0)


def _padded_if_empty(logits: Tensor) -> Tensor:
    """With few classes, the last ranks may have none."""
    return logits if logits.shape[-1] else F.pad(logits, (0, 1), value=-math.inf)


def _pick(shard: Shard, logits: Tensor, ids: Tensor) -> Tensor:
    """The local ``logits`` at whole ``ids``, and 0 where another rank has the class."""
    positions = ids[shard.rows] - shard.classes.start
    is_here = (positions >= 0) & (positions < logits.shape[-1])
    picked = _padded_if_empty(logits).gather(-1, torch.where(is_here, positions, 0))
    return torch.where(is_here, picked, 0)
