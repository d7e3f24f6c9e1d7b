"""The token statistics ops and their autograd. Classes are last, and arguments are checked.

The target is int64, with a last dimension that holds each row's ids.
"""

import math
from typing import Any

import torch
from torch import Tensor

from pyutils._core import torch_compat
from pyutils.ops import autograd, native
from pyutils.ops import token_stats_plain as plain
from pyutils.ops.logits import accumulator, as_rows, has_op
from pyutils.ops.token_stats_plain import SAVED_ROW_FIELDS, StatsOptions

native.library.define(
    "token_stats(Tensor logits, Tensor target, int ignore_index, float temperature, float softcap) "
    "-> (Tensor log_prob, Tensor entropy, Tensor prediction, Tensor saved)"
)
native.library.define(
    "token_stats_backward_(Tensor(a!) grad_logits, Tensor? logits, Tensor? grad_log_prob, "
    "Tensor? grad_entropy, Tensor target, Tensor saved, int ignore_index, float temperature, "
    "float softcap) -> ()"
)
_forward_op = torch.ops.pyutils.token_stats.default
_backward_op = torch.ops.pyutils.token_stats_backward_.default

_Results = tuple[Tensor, Tensor, Tensor, Tensor]


def token_stats(
    logits: Tensor, target: Tensor, options: StatsOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probabilities, which are shaped like the target, the entropy and the prediction."""
    if native.choose_path(logits.device, logits, target) == native.FALLBACK:
        log_prob, entropy, prediction, _ = plain.forward(logits, target, options)
        return log_prob, entropy, prediction
    if logits.dim() in (2, 3):
        log_prob, entropy, prediction, _ = _forward_op(logits, target, *options)
        return log_prob, entropy, prediction
    rows, shape = as_rows(logits), logits.shape[:-1]
    ids = target.reshape(*rows.shape[:-1], target.shape[-1])
    log_prob, entropy, prediction = token_stats(rows, ids, options)
    return log_prob.view(target.shape), entropy.view(shape), prediction.view(shape)


def forward(logits: Tensor, target: Tensor, options: StatsOptions) -> _Results:
    """The op's results, outside autograd."""
    if not has_op(logits):
        return plain.forward(logits.detach(), target, options)
    with torch_compat.below_autograd():
        return _forward_op(logits, target, *options)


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
    tensors = (grad_logits, logits, grad_log_prob, grad_entropy, target, saved)
    if has_op(grad_logits):
        _backward_op(*tensors, *options)
    else:
        plain.backward_(*tensors, options)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: _Results) -> None:
    logits, target, *options = inputs
    _, _, prediction, saved = output
    ctx.mark_non_differentiable(prediction, saved)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(logits, target, saved)
    ctx.options = StatsOptions(*options)


def _backward(
    ctx: Any, grad_log_prob: Tensor | None, grad_entropy: Tensor | None, *unused: None
) -> tuple[Tensor | None, ...]:
    logits, target, saved = ctx.saved_tensors
    if grad_log_prob is None and grad_entropy is None:
        grad = None
    elif autograd.wants_differentiable_backward(grad_log_prob, grad_entropy):

        def stats_of(logits: Tensor) -> tuple[Tensor, Tensor]:
            log_prob, entropy, _, _ = plain.forward(logits, target, ctx.options)
            return log_prob, entropy

        (grad,) = autograd.differentiate(stats_of, [logits], [grad_log_prob, grad_entropy])
    else:
        grad = torch.empty_like(logits)
        backward_(grad, logits, grad_log_prob, grad_entropy, target, saved, ctx.options)
    return autograd.for_first_input(ctx, grad)


def _forward_plain(logits: Tensor, target: Tensor, *options: Any) -> tuple[Tensor, ...]:
    results = plain.forward(logits, target, StatsOptions(*options))
    return tuple(result.contiguous() for result in results)


def _backward_plain(
    grad_logits: Tensor,
    logits: Tensor | None,
    grad_log_prob: Tensor | None,
    grad_entropy: Tensor | None,
    target: Tensor,
    saved: Tensor,
    *options: Any,
) -> None:
    grads = (grad_log_prob, grad_entropy)
    plain.backward_(grad_logits, logits, *grads, target, saved, StatsOptions(*options))


def _fake(logits: Tensor, target: Tensor, *options: Any) -> _Results:
    rows, dtype = logits.shape[:-1], accumulator(logits.dtype)
    return (
        logits.new_empty(target.shape, dtype=dtype),
        logits.new_empty(rows, dtype=dtype),
        logits.new_empty(rows, dtype=torch.int64),
        logits.new_empty((SAVED_ROW_FIELDS + target.shape[-1], math.prod(rows)), dtype=dtype),
    )


native.library.impl("token_stats", _forward_plain, "CompositeExplicitAutograd")
native.library.impl("token_stats_backward_", _backward_plain, "CompositeExplicitAutograd")
torch.library.register_fake(_forward_op, _fake, lib=native.library)
torch.library.register_fake(_backward_op, lambda *arguments: None, lib=native.library)
torch.library.register_autograd(
    _forward_op, _backward, setup_context=_setup_context, lib=native.library
)
