"""The fused cross-entropy ops and their autograd. Classes are last, and arguments are checked."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyutils._core import torch_compat
from pyutils._core.layout import overlaps_itself
from pyutils.ops import autograd, native
from pyutils.ops import cross_entropy_plain as plain
from pyutils.ops.autograd import is_learned
from pyutils.ops.cross_entropy_plain import NONE, Options, Weights
from pyutils.ops.logits import accumulator, as_rows, has_op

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
_forward_op = torch.ops.pyutils.cross_entropy.default
_backward_op = torch.ops.pyutils.cross_entropy_backward_.default

_Results = tuple[Tensor, Tensor, Tensor]


class _Call(NamedTuple):
    logits: Tensor
    target: Tensor
    weights: Weights
    options: Options


def cross_entropy(
    logits: Tensor, target: Tensor, weights: Weights, options: Options, inplace: bool
) -> Tensor:
    """The loss in the accumulator dtype, by the quickest path that is open."""
    tensors = (logits, target, *weights)
    is_eager = autograd.allows_own_backward(*tensors)
    is_plain = not is_eager and native.choose_path(logits.device, *tensors) == native.FALLBACK
    if is_plain or is_learned(weights.classes) or is_learned(target):
        return plain.loss(logits, target, weights, options)
    if is_learned(weights.tokens) or is_learned(weights.normalizer):

        def row_losses(fixed: Weights, unreduced: Options) -> Tensor:
            return cross_entropy(logits, target, fixed, unreduced, inplace)

        return with_learned_weights(row_losses, target, weights, options)
    if logits.dim() not in (2, 3):
        return _with_reshaped_rows(logits, target, weights, options, inplace)
    if not is_eager:
        # A compiler plans its own memory, so there is nothing to do for `inplace`.
        return _forward_op(logits, target, *weights, *options)[0]
    loss = try_direct(logits, target, weights, options, inplace)
    if loss is not None:
        return loss
    results = forward(logits, target, weights, options)
    if not is_learned(logits):
        return results[0]
    return _record(logits, target, weights, options, results, inplace)


def try_direct(
    logits: Tensor, target: Tensor, weights: Weights, options: Options, inplace: bool
) -> Tensor | None:
    """The loss through the binding, or None. It checks the tensors itself, so any may be given."""
    device = logits.device
    if native.choose_path(device) != native.DIRECT:
        return None
    learned = logits.requires_grad and torch.is_grad_enabled()
    arguments = (logits, target, *weights, *options, device, learned)
    results = native._C.try_cross_entropy(*arguments)
    if results is None:
        return None
    return _record(logits, target, weights, options, results, inplace) if learned else results[0]


def forward(logits: Tensor, target: Tensor, weights: Weights, options: Options) -> _Results:
    """The op's results, outside autograd."""
    if not has_op(logits):
        with torch.no_grad():
            return plain.forward(logits, target, weights, options)
    with torch_compat.below_autograd():
        return _forward_op(logits, target, *weights, *options)


def backward_(grad_logits: Tensor, *arguments: Any) -> None:
    """Takes the arguments of ``plain.backward_``."""
    is_direct = native.choose_path(grad_logits.device) == native.DIRECT
    if not (is_direct and native._C.try_cross_entropy_backward(grad_logits, *arguments)):
        (_backward_op if has_op(grad_logits) else plain.backward_)(grad_logits, *arguments)


def with_learned_weights(
    row_losses: Callable[[Weights, Options], Tensor],
    target: Tensor,
    weights: Weights,
    options: Options,
) -> Tensor:
    """Leave the logits to the kernel, and let autograd see the weighting of the rows."""
    learned = weights.tokens if is_learned(weights.tokens) else None
    fixed = Weights(weights.classes, weights.tokens if learned is None else None, None)
    losses = row_losses(fixed, options._replace(reduction=NONE))
    shares = plain.target_weights(target, weights, options, losses.dtype)
    divisor = plain.denominator(shares, weights, options)
    return plain.reduce(losses if learned is None else losses * learned, divisor, options)


def _with_reshaped_rows(
    logits: Tensor, target: Tensor, weights: Weights, options: Options, inplace: bool
) -> Tensor:
    rows = as_rows(logits)
    if weights.tokens is not None:
        weights = weights._replace(tokens=weights.tokens.reshape(rows.shape[:-1]))
    target = target.reshape(rows.shape if target.is_floating_point() else rows.shape[:-1])
    loss = cross_entropy(rows, target, weights, options, inplace)
    return loss.view(logits.shape[:-1]) if options.reduction == NONE else loss


def _save(
    ctx: Any,
    logits: Tensor,
    target: Tensor,
    weights: Weights,
    options: Options,
    results: _Results,
    inplace: bool = False,
) -> Tensor:
    loss, coefficients, denominator = results
    ctx.save_for_backward(logits, target, coefficients, denominator, *weights)
    ctx.options, ctx.inplace = options, inplace
    return loss


def _backward(ctx: Any, grad_loss: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
    logits, target, coefficients, denominator, weight, token_weight, normalizer = ctx.saved_tensors
    options = ctx.options
    if autograd.wants_differentiable_backward(grad_loss):
        weights = Weights(weight, token_weight, normalizer)

        def loss_of(logits: Tensor) -> Tensor:
            return plain.loss(logits, target, weights, options)

        (grad,) = autograd.differentiate(loss_of, [logits], grad_loss)
    else:
        grad, source = (
            (logits.detach(), None) if ctx.inplace else (torch.empty_like(logits), logits)
        )
        saved = (target, weight, coefficients, denominator, options.softcap, options.skip_masked)
        backward_(grad, source, grad_loss, *saved)
        if ctx.inplace:
            torch.autograd.graph.increment_version(logits)
    return autograd.for_first_input(ctx, grad)


class _CrossEntropy(torch.autograd.Function):
    """Puts the op's backward on a loss that is already computed. It is quicker to enter."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rest: tuple[Any, ...]) -> Tensor:
        return _save(ctx, logits, *rest)

    backward = staticmethod(_backward)


def _record(
    logits: Tensor,
    target: Tensor,
    weights: Weights,
    options: Options,
    results: _Results,
    inplace: bool,
) -> Tensor:
    if inplace:
        if overlaps_itself(logits):
            raise ValueError("inplace_backward cannot overwrite logits whose elements share memory")
        inplace = torch_compat.autograd_would_notice_overwrite(logits)
    if target.is_inference():  # as a teacher's probabilities may be; autograd cannot save it
        target = target.clone()
    return _CrossEntropy.apply(logits, (target, weights, options, results, inplace))


def _by_name(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    token_weight: Tensor | None,
    normalizer: Tensor | None,
    *options: Any,
) -> _Call:
    return _Call(logits, target, Weights(weight, token_weight, normalizer), Options(*options))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: _Results) -> None:
    call = _by_name(*inputs)
    _, *others_need_grad = ctx.needs_input_grad
    if any(others_need_grad):
        raise ValueError("the op has a gradient only for its logits; use pyutils.cross_entropy")
    _, coefficients, denominator = output
    ctx.mark_non_differentiable(coefficients, denominator)
    _save(ctx, *call, output)


def _op_plain(*arguments: Any) -> _Results:
    loss, coefficients, denominator = plain.forward(*_by_name(*arguments))
    return loss.contiguous(), coefficients, denominator


def _op_fake(*arguments: Any) -> _Results:
    logits, _, _, options = _by_name(*arguments)
    rows, dtype = logits.shape[:-1], accumulator(logits.dtype)
    return (
        logits.new_empty(rows if options.reduction == NONE else (), dtype=dtype),
        logits.new_empty((4, math.prod(rows)), dtype=dtype),
        logits.new_empty((), dtype=dtype),
    )


native.library.impl("cross_entropy", _op_plain, "CompositeExplicitAutograd")
native.library.impl("cross_entropy_backward_", plain.backward_, "CompositeExplicitAutograd")
torch.library.register_fake(_forward_op, _op_fake, lib=native.library)
torch.library.register_fake(_backward_op, lambda *arguments: None, lib=native.library)
torch.library.register_autograd(
    _forward_op, _backward, setup_context=_setup_context, lib=native.library
)
