"""The distillation ops and their autograd. Classes are last, and arguments are checked.

They give each row's unweighted loss. ``weight`` only marks, with a 0, the rows to skip.
"""

from typing import Any

import torch
from torch import Tensor

from pyutils._core import torch_compat
from pyutils.ops import autograd, native
from pyutils.ops import distillation_fallback as fallback
from pyutils.ops.distillation_fallback import DistillationOptions
from pyutils.ops.logits import accumulator, as_rows

_OPTIONS = ", ".join(f"float {name}" for name in DistillationOptions._fields)
native.library.define(
    f"distillation(Tensor logits, Tensor teacher, Tensor? weight, {_OPTIONS}) "
    "-> (Tensor losses, Tensor saved)"
)
native.library.define(
    "distillation_backward_(Tensor(a!) grad_logits, Tensor? logits, Tensor teacher, "
    f"Tensor grad_losses, Tensor saved, {_OPTIONS}) -> ()"
)
_forward_op = torch.ops.pyutils.distillation.default
_backward_op = torch.ops.pyutils.distillation_backward_.default


def distillation(
    logits: Tensor, teacher: Tensor, weight: Tensor | None, options: DistillationOptions
) -> Tensor:
    has_kernel = (
        native.choose_path(logits.device, logits, teacher, weight, op="distillation")
        != native.FALLBACK
    )
    if not (has_kernel or autograd.is_ordinary(logits, teacher, weight)):
        return fallback.differentiable(logits, teacher, weight, options)
    rows = as_rows(logits)
    weight = None if weight is None else weight.reshape(rows.shape[:-1])
    op = _forward_op if has_kernel else _Fallback.apply
    return op(rows, teacher.reshape(rows.shape), weight, *options)[0].view(logits.shape[:-1])


def distill_chunk_(
    logits: Tensor,
    teacher: Tensor,
    weight: Tensor | None,
    grad_losses: Tensor | None,
    options: DistillationOptions,
) -> Tensor:
    """The losses, outside autograd. Given ``grad_losses``, their gradient replaces the logits."""
    with torch_compat.below_autograd():
        forward = _forward_op if _has_kernel(logits) else fallback.forward
        losses, saved = forward(logits, teacher, weight, *options)
        if grad_losses is not None:
            backward_ = _backward_op if _has_kernel(logits) else fallback.backward_
            backward_(logits, None, teacher, grad_losses.expand(losses.shape), saved, *options)
    return losses


def _has_kernel(logits: Tensor) -> bool:
    return logits.is_meta or native.supports(logits.device, "distillation")


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.options = DistillationOptions(*inputs[3:])


def _backward(ctx: Any, grad_losses: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    logits, teacher, weight, saved = ctx.saved_tensors
    if autograd.wants_differentiable_backward(grad_losses):
        (grad,) = autograd.differentiate(
            lambda x: fallback.differentiable(x, teacher, weight, ctx.options),
            [logits],
            grad_losses,
        )
    else:
        grad = torch.empty_like(logits)
        backward_ = _backward_op if _has_kernel(logits) else fallback.backward_
        backward_(grad, logits, teacher, grad_losses, saved, *ctx.options)
    return autograd.for_first_input(ctx, grad)


class _Fallback(torch.autograd.Function):
    forward = staticmethod(fallback.forward)
    setup_context = staticmethod(_setup_context)
    backward = staticmethod(_backward)


def _fake(logits: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    losses = logits.new_empty(logits.shape[:-1], dtype=accumulator(logits.dtype))
    return losses, losses.new_empty(*losses.shape, fallback.SAVED_FIELDS)


native.library.impl("distillation", fallback.forward, "CompositeExplicitAutograd")
native.library.impl("distillation_backward_", fallback.backward_, "CompositeExplicitAutograd")
torch.library.register_fake(_forward_op, _fake, lib=native.library)
torch.library.register_fake(_backward_op, lambda *arguments: None, lib=native.library)
torch.library.register_autograd(
    _forward_op, _backward, setup_context=_setup_context, lib=native.library
)
