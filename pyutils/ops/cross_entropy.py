"""The fused cross-entropy ops and their autograd. Classes are last, and arguments are checked."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyutils._core import torch_compat
from pyutils._core.layout import overlaps_itself
from pyutils.ops import cross_entropy_plain as plain
from pyutils.ops import native
from pyutils.ops.cross_entropy_plain import NONE, Options, Weights

native.library.define(
    "cross_entropy(Tensor logits, Tensor target, Tensor? weight, Tensor? token_weight, "
    "Tensor? normalizer, int ignore_index, int reduction, float smoothing, float z_loss, "
    "float softcap) -> (Tensor loss, Tensor coefficients, Tensor denominator)"
)
native.library.define(
    "cross_entropy_backward_(Tensor(a!) grad_logits, Tensor? logits, Tensor grad_loss, "
    "Tensor target, Tensor? weight, Tensor coefficients, Tensor denominator, float softcap) -> ()"
)
_forward_op = torch.ops.pyutils.cross_entropy.default
_backward_op = torch.ops.pyutils.cross_entropy_backward_.default


def cross_entropy(
    logits: Tensor, target: Tensor, weights: Weights, options: Options, inplace: bool
) -> Tensor:
    """The loss against class indices, in the accumulator dtype, by the best road that is open."""
    if needs_plain_version(logits, target, *weights) or is_learned(weights.classes):
        return plain.forward(logits, target, weights, options)[0]
    if is_learned(weights.tokens) or is_learned(weights.normalizer):

        def row_losses(fixed: Weights, unreduced: Options) -> Tensor:
            return cross_entropy(logits, target, fixed, unreduced, inplace)

        return with_learned_weights(row_losses, target, weights, options)
    if logits.dim() not in (2, 3):
        return _with_reshaped_rows(logits, target, weights, options, inplace)
    if torch.compiler.is_compiling():
        # The compiler plans its own memory, so there is nothing to do for `inplace`.
        return forward(logits, target, weights, options)[0]
    if not is_learned(logits):
        with torch_compat.below_autograd():
            return forward(logits, target, weights, options)[0]
    if inplace:
        if overlaps_itself(logits):
            raise ValueError("inplace_backward cannot overwrite logits whose elements share memory")
        inplace = torch_compat.autograd_would_notice_overwrite(logits)
    return _CrossEntropy.apply(logits, target, weights, options, inplace)


def needs_plain_version(*tensors: Tensor | None) -> bool:
    for tensor in tensors:
        if tensor is not None and type(tensor) not in torch_compat.ORDINARY_TYPES:
            return True
    return torch_compat.transform_is_active()


def wants_differentiable_backward(grad_loss: Tensor) -> bool:
    """Whether this backward pass is itself being differentiated or batched."""
    return (
        torch.is_grad_enabled()
        or torch_compat.transform_is_active()
        or torch_compat.is_batched_gradient(grad_loss)
    )


def forward(
    logits: Tensor, target: Tensor, weights: Weights, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    if native.supports(logits.device):
        return _forward_op(logits, target, *weights, *options)
    return plain.forward(logits, target, weights, options)


def backward_(grad_logits: Tensor, *arguments: Any) -> None:
    (_backward_op if native.supports(grad_logits.device) else plain.backward_)(
        grad_logits, *arguments
    )


def is_learned(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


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


def differentiate(
    loss_of: Callable[..., Tensor], inputs: Sequence[Tensor | None], grad_loss: Tensor
) -> list[Any]:
    """A backward pass in plain torch, with a gradient for each input that requires one."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views, since one input may have been computed from another, as with tied weights.
        views = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        loss = loss_of(*views)
    learned = [view for view in views if view is not None and view.requires_grad]
    grads = iter(torch.autograd.grad(loss, learned, grad_loss, create_graph=create_graph))
    return [next(grads) if view is not None and view.requires_grad else None for view in views]


def _with_reshaped_rows(
    logits: Tensor, target: Tensor, weights: Weights, options: Options, inplace: bool
) -> Tensor:
    rows = logits.unsqueeze(0) if logits.dim() == 1 else _as_three_dims(logits)
    if weights.tokens is not None:
        weights = weights._replace(tokens=weights.tokens.reshape(rows.shape[:-1]))
    loss = cross_entropy(rows, target.reshape(rows.shape[:-1]), weights, options, inplace)
    return loss.view(target.shape) if options.reduction == NONE else loss


def _as_three_dims(logits: Tensor) -> Tensor:
    """A view if the rows have at most one break in their spacing, as slices and images do."""
    split, inner_reach = 1, None
    for dim in range(logits.dim() - 2, -1, -1):
        if logits.shape[dim] == 1:
            continue
        if inner_reach is not None and logits.stride(dim) != inner_reach:
            split = dim + 1
            break
        inner_reach = logits.stride(dim) * logits.shape[dim]
    return logits.flatten(split, -2).flatten(0, split - 1)


class _CrossEntropy(torch.autograd.Function):
    """The eager road: quicker to enter than the op's own autograd, and able to work in place."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, weights: Weights, options: Options, inplace: bool
    ) -> Tensor:
        with torch_compat.below_autograd():
            loss, coefficients, denominator = forward(logits, target, weights, options)
        ctx.save_for_backward(logits, target, coefficients, denominator, *weights)
        ctx.options, ctx.inplace = options, inplace
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        return _grad_logits(ctx, grad_loss), None, None, None, None


def _grad_logits(ctx: Any, grad_loss: Tensor) -> Tensor:
    logits, target, coefficients, denominator, *weights = ctx.saved_tensors
    if wants_differentiable_backward(grad_loss):

        def loss_of(logits: Tensor) -> Tensor:
            return plain.forward(logits, target, Weights(*weights), ctx.options)[0]

        return differentiate(loss_of, [logits], grad_loss)[0]

    grad, source = (logits.detach(), None) if ctx.inplace else (torch.empty_like(logits), logits)
    softcap = ctx.options.softcap
    backward_(grad, source, grad_loss, target, weights[0], coefficients, denominator, softcap)
    if ctx.inplace:
        torch.autograd.graph.increment_version(logits)
    return grad


def _op_setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    if any(ctx.needs_input_grad[2:5]):
        raise ValueError("the op has no gradient for its weights; use pyutils.cross_entropy")
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs[:2], *output[1:], *inputs[2:5])
    ctx.options, ctx.inplace = Options(*inputs[5:]), False


def _op_backward(ctx: Any, grad_loss: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
    return _grad_logits(ctx, grad_loss), *[None] * 9


def _op_plain(logits: Tensor, target: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    loss, *saved = plain.forward(logits, target, Weights(*rest[:3]), Options(*rest[3:]))
    return loss.contiguous(), saved[0].contiguous(), saved[1]


def _op_fake(logits: Tensor, target: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    is_reduced = Options(*rest[3:]).reduction != NONE
    shapes = (() if is_reduced else logits.shape[:-1], (4, target.numel()), ())
    loss, coefficients, denominator = (
        logits.new_empty(shape, dtype=plain.accumulator(logits.dtype)) for shape in shapes
    )
    return loss, coefficients, denominator


native.library.impl("cross_entropy", _op_plain, "CompositeExplicitAutograd")
native.library.impl("cross_entropy_backward_", plain.backward_, "CompositeExplicitAutograd")
torch.library.register_fake(_forward_op, _op_fake, lib=native.library)
torch.library.register_fake(_backward_op, lambda *arguments: None, lib=native.library)
torch.library.register_autograd(
    _forward_op, _op_backward, setup_context=_op_setup_context, lib=native.library
)
