"""The linear losses. `LinearLoss` says what each function is given, and does all the rest."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyutils.ops import (
    cross_entropy,
    cross_entropy_fallback,
    distillation,
    distillation_fallback,
    token_stats,
    token_stats_fallback,
)
from pyutils.ops.linear import LinearLoss
from pyutils.ops.logits import Weights
from pyutils.ops.native import FALLBACK
from pyutils.ops.token_stats_fallback import StatsOptions


def _cross_entropy(
    path: str, grads: Any, logits: Tensor, target: Tensor, weight: Tensor | None, *rest: Any
) -> Sequence[Tensor]:
    weights, options = Weights(weight, None, None), cross_entropy_fallback.Options(*rest)
    if path == FALLBACK:
        return [cross_entropy_fallback.loss(logits, target, weights, options)]
    losses, *saved = cross_entropy.forward_op(logits, target, *weights, *options)
    if grads:
        masking = (options.softcap, options.skip_masked)
        cross_entropy.backward_op(logits, None, *grads, target, weight, *saved, *masking)
    return [losses]


def _token_stats(
    path: str, grads: Any, logits: Tensor, target: Tensor, *options: Any
) -> Sequence[Tensor]:
    if path == FALLBACK:
        return token_stats_fallback.token_stats(logits, target, StatsOptions(*options))
    *stats, saved = token_stats.forward_op(logits, target, *options)
    if grads:
        token_stats.backward_op(logits, None, *grads[:2], target, saved, *options)
    return stats


def _distillation(
    path: str, grads: Any, logits: Tensor, teacher: Tensor, counted: Tensor, *options: float
) -> Sequence[Tensor]:
    if path == FALLBACK:
        named = distillation_fallback.DistillationOptions(*options)
        return [distillation_fallback.losses(logits, teacher, counted, named)]
    losses, saved = distillation.forward_op(logits, teacher, counted, *options)
    if grads:
        upstream = grads[0].expand_as(losses)
        distillation.backward_op(logits, None, teacher, upstream, saved, *options)
    return [losses]


linear_cross_entropy = LinearLoss(
    "cross_entropy",
    _cross_entropy,
    "Tensor? weight, int ignore_index, int reduction, float smoothing, float z_loss, "
    "float softcap, bool skip_masked",
)
linear_token_stats = LinearLoss(
    "token_stats", _token_stats, token_stats.OPTIONS_SCHEMA, entropy=None, prediction=torch.int64
)
linear_distillation = LinearLoss("distillation", _distillation, distillation.OPTIONS_SCHEMA)
