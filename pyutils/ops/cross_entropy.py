"""The cross-entropy ops and their autograd. Classes are last, and arguments are checked."""

import math
from typing import Any

import torch
from torch import Tensor

from pyutils._core import torch_compat
from pyutils._core.layout import overlaps_itself
from pyutils.ops import autograd, native
from pyutils.ops import cross_entropy_fallback as fallback
from pyutils.ops.cross_entropy_fallback import Options
from pyutils.ops.logits import NONE, Weights, accumulator, as_rows, reduce

native.library.define(
    "cross_entropy(Tensor logits, Tensor target, Tensor? weight, Tensor? token_weight, "
    "Tensor? normalizer, int ignore_index, int reduction, float smoothing, float z_loss, "
    "float softcap, bool skip_masked=False) "
    "-> (Tensor loss, Tensor coefficients, Tensor denominator)"
)
native.library.define(
    "cross_entropy_backward_(Tensor(a!) grad_logits, Tensor? logits, Tensor grad_loss, "
    "Tensor target, Tensor? weight, Tensor coefficients, Tensor denominator, float softcap, "
    "bool skip_masked=False) -> ()"
)
forward_op = torch.ops.pyutils.cross_entropy.default
backward_op = torch.ops.pyutils.cross_entropy_backward_.default

_Call = tuple[Tensor, Tensor, Weights, Options]  # the logits and the target come first
_Results = tuple[Tensor, Tensor, Tensor]


def cross_entropy(
    logits: Tensor, target: Tensor, weights: Weights, options: Options, path: str, inplace: bool
) -> Tensor:
    """The loss in the accumulator dtype, by the kernels. Only the direct path works in place."""
    if autograd.is_learned(weights.tokens, weights.normalizer):
        # The kernel takes the logits, and autograd sees the weighting of the rows.
        shares = fallback.mean_shares(target, weights, options, logits.dtype)
        counted = fallback.counted_rows(target, weights, options).to(shares.dtype)
        fixed, unreduced = Weights(weights.classes, counted, None), options._replace(reduction=NONE)
        losses = cross_entropy(logits, target, fixed, unreduced, path, inplace)
        return reduce(losses, shares, weights, options.reduction)
    rows = as_rows(logits)
    if rows is not logits:
        target = target.reshape(rows.shape if target.is_floating_point() else rows.shape[:-1])
        if weights.tokens is not None:
            weights = weights._replace(tokens=weights.tokens.reshape(rows.shape[:-1]))
    loss = try_direct(rows, target, weights, options, inplace) if path == native.DIRECT else None
    if loss is None:
        loss = forward_op(rows, target, *weights, *options)[0]
    return loss if rows is logits or options.reduction != NONE else loss.view(logits.shape[:-1])


def try_direct(
    logits: Tensor, target: Tensor, weights: Weights, options: Options, inplace: bool
) -> Tensor | None:
    """The loss through the binding, or None. It checks the tensors itself, so any may be given."""
    learned = logits.requires_grad and torch.is_grad_enabled()
    arguments = (logits, target, *weights, *options, logits.device, learned)
    results = native._C.try_cross_entropy(*arguments)
    if results is None or not learned:
        return results and results[0]
    if inplace and overlaps_itself(logits):
        raise ValueError("inplace_backward cannot overwrite logits whose elements share memory")
    inplace = inplace and torch_compat.autograd_would_notice_overwrite(logits)
    return _CrossEntropy.apply(logits, ((logits, target, weights, options), results, inplace))


def _save(ctx: Any, call: _Call, results: _Results, inplace: bool = False) -> Tensor:
    (logits, target, weights, ctx.options), (loss, coefficients, denominator) = call, results
    target = target.clone() if target.is_inference() else target
    ctx.save_for_backward(logits, target, coefficients, denominator, *weights)
    ctx.inplace = inplace
    return loss


def _backward(ctx: Any, grad_loss: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
    logits, target, coefficients, denominator, *weights = ctx.saved_tensors
    options, path = ctx.options, native.choose_path(logits.device, op="cross_entropy")
    if path == native.FALLBACK or autograd.wants_differentiable_backward(grad_loss):
        (grad,) = autograd.differentiate(
            lambda x: fallback.loss(x, target, Weights(*weights), options), [logits], grad_loss
        )
        return autograd.for_first_input(ctx, grad)
    inplace = ctx.inplace and not torch_compat.retains_graph()
    grad, source = (logits.detach(), None) if inplace else (torch.empty_like(logits), logits)
    saved = (target, weights[0], coefficients, denominator)
    arguments = (grad, source, grad_loss, *saved, options.softcap, options.skip_masked)
    if not (path == native.DIRECT and native._C.try_cross_entropy_backward(*arguments)):
        backward_op(*arguments)
    if inplace:
        torch.autograd.graph.increment_version(logits)
    return autograd.for_first_input(ctx, grad)


class _CrossEntropy(torch.autograd.Function):
    """Puts the op's backward on a loss that is already computed. It is quicker to enter."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rest: tuple[_Call, _Results, bool]) -> Tensor:
        return _save(ctx, *rest)

    backward = staticmethod(_backward)


def _group(logits: Tensor, target: Tensor, *rest: Any) -> _Call:
    return logits, target, Weights(*rest[:3]), Options(*rest[3:])


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: _Results) -> None:
    if any(ctx.needs_input_grad[1:]):
        raise ValueError("the op has a gradient only for its logits; use pyutils.cross_entropy")
    ctx.mark_non_differentiable(*output[1:])
    _save(ctx, _group(*inputs), output)


def _fake(*arguments: Any) -> _Results:
    logits, _, _, options = _group(*arguments)
    rows, dtype = logits.shape[:-1], accumulator(logits.dtype)
    return (
        logits.new_empty(rows if options.reduction == NONE else (), dtype=dtype),
        logits.new_empty((4, math.prod(rows)), dtype=dtype),
        logits.new_empty((), dtype=dtype),
    )


def _without_kernel(*arguments: Any) -> tuple[Tensor, ...]:
    unused = (tensor.zero_() for tensor in _fake(*arguments)[1:])
    return fallback.loss(*_group(*arguments)).contiguous(), *unused


autograd.register("cross_entropy", _without_kernel, _fake, _setup_context, _backward)
