"""The token statistics ops and their autograd. Classes are last, and arguments are checked.

The target is int64, with a last dimension that holds each row's ids.
"""

import math
from typing import Any

import torch
from torch import Tensor

from pyutils.ops import autograd, native
from pyutils.ops import token_stats_fallback as fallback
from pyutils.ops.logits import accumulator, as_rows
from pyutils.ops.token_stats_fallback import Stats, StatsOptions

OPTIONS_SCHEMA = "int ignore_index, float temperature, float softcap"
native.library.define(
    f"token_stats(Tensor logits, Tensor target, {OPTIONS_SCHEMA}) "
    "-> (Tensor log_prob, Tensor entropy, Tensor prediction, Tensor saved)"
)
native.library.define(
    "token_stats_backward_(Tensor(a!) grad_logits, Tensor? logits, Tensor? grad_log_prob, "
    f"Tensor? grad_entropy, Tensor target, Tensor saved, {OPTIONS_SCHEMA}) -> ()"
)
forward_op = torch.ops.pyutils.token_stats.default
backward_op = torch.ops.pyutils.token_stats_backward_.default

_SAVED_ROW_FIELDS = 3  # as in csrc/common/token_stats.h


def token_stats(logits: Tensor, target: Tensor, options: StatsOptions) -> Stats:
    """The log-probabilities, which are shaped like the target, the entropy and the prediction."""
    if native.choose_path(logits.device, logits, target, op="token_stats") == native.FALLBACK:
        return fallback.token_stats(logits, target, options)
    rows, shape = as_rows(logits), logits.shape[:-1]
    ids = target.reshape(*rows.shape[:-1], target.shape[-1])
    log_prob, entropy, prediction, _ = forward_op(rows, ids, *options)
    if rows is logits:
        return log_prob, entropy, prediction
    return log_prob.view(target.shape), entropy.view(shape), prediction.view(shape)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, target, *options = inputs
    _, _, prediction, saved = output
    ctx.mark_non_differentiable(prediction, saved)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(logits, autograd.savable(target), saved)
    ctx.options = StatsOptions(*options)


def _backward(
    ctx: Any, grad_log_prob: Tensor | None, grad_entropy: Tensor | None, *unused: None
) -> tuple[Tensor | None, ...]:
    logits, target, saved = ctx.saved_tensors
    grads, path = (grad_log_prob, grad_entropy), native.choose_path(logits.device, op="token_stats")
    if grad_log_prob is None and grad_entropy is None:
        grad = None
    elif path == native.FALLBACK or autograd.wants_differentiable_backward(*grads):
        (grad,) = autograd.differentiate(
            lambda x: fallback.token_stats(x, target, ctx.options)[:2], [logits], grads
        )
    else:
        grad = torch.empty_like(logits)
        backward_op(grad, logits, *grads, target, saved, *ctx.options)
    return autograd.for_first_input(ctx, grad)


def _fake(logits: Tensor, target: Tensor, *options: Any) -> tuple[Tensor, ...]:
    rows, dtype = logits.shape[:-1], accumulator(logits.dtype)
    return (
        logits.new_empty(target.shape, dtype=dtype),
        logits.new_empty(rows, dtype=dtype),
        logits.new_empty(rows, dtype=torch.int64),
        logits.new_empty((_SAVED_ROW_FIELDS + target.shape[-1], math.prod(rows)), dtype=dtype),
    )


def _without_kernel(logits: Tensor, target: Tensor, *options: Any) -> tuple[Tensor, ...]:
    stats = fallback.token_stats(logits, target, StatsOptions(*options))
    return *(result.contiguous() for result in stats), _fake(logits, target)[-1].zero_()


autograd.register("token_stats", _without_kernel, _fake, _setup_context, _backward)
