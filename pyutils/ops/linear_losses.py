"""The linear losses. `LinearLoss` says what each function is given, and does all the rest."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyutils.ops import cross_entropy, cross_entropy_fallback, token_stats, token_stats_fallback
from pyutils.ops.cross_entropy_fallback import Options
from pyutils.ops.distillation import distill_chunk_, distillation
from pyutils.ops.distillation_fallback import DistillationOptions
from pyutils.ops.linear import Grads, LinearLoss
from pyutils.ops.logits import Weights
from pyutils.ops.native import FALLBACK
from pyutils.ops.token_stats_fallback import StatsOptions


def _cross_entropy(
    path: str, grads: Grads, logits: Tensor, target: Tensor, weight: Tensor | None, *rest: Any
) -> Sequence[Tensor]:
    weights, options = Weights(weight, None, None), Options(*rest)
    if path == FALLBACK:
        return [cross_entropy_fallback.loss(logits, target, weights, options)]
    losses, *saved = cross_entropy.forward_op(logits, target, *weights, *options)
    if grads:
        masking = (options.softcap, options.skip_masked)
        cross_entropy.backward_op(logits, None, *grads, target, weight, *saved, *masking)
    return [losses]


def _token_stats(
    path: str, grads: Grads, logits: Tensor, target: Tensor, *options: Any
) -> Sequence[Tensor]:
    if path == FALLBACK:
        return token_stats_fallback.token_stats(logits, target, StatsOptions(*options))
    *stats, saved = token_stats.forward_op(logits, target, *options)
    if grads:
        token_stats.backward_op(logits, None, *grads[:2], target, saved, *options)
    return stats


def _distillation(
    path: str, grads: Grads, logits: Tensor, teacher: Tensor, counted: Tensor, *rest: float
) -> Sequence[Tensor]:
    options = DistillationOptions(*rest)
    if path == FALLBACK:
        return [distillation(logits, teacher, counted, options)]
    return [distill_chunk_(logits, teacher, counted, grads[0] if grads else None, options)]


linear_cross_entropy = LinearLoss(
    "cross_entropy",
    _cross_entropy,
    "Tensor? weight, int ignore_index, int reduction, float smoothing, float z_loss, "
    "float softcap, bool skip_masked",
)
linear_token_stats = LinearLoss(
    "token_stats", _token_stats, token_stats.OPTIONS_SCHEMA, entropy=None, prediction=torch.int64
)
linear_distillation = LinearLoss(
    "distillation", _distillation, ", ".join(f"float {x}" for x in DistillationOptions._fields)
)
