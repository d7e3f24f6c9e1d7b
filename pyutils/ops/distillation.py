"""The distillation ops and their autograd. Classes are last, and arguments are checked.

They give each row's unweighted loss. ``weight`` only marks, with a 0, the rows to skip.
"""

from typing import Any

import torch
from torch import Tensor

from pyutils.ops import autograd, native
from pyutils.ops import distillation_fallback as fallback
from pyutils.ops.distillation_fallback import DistillationOptions
from pyutils.ops.logits import accumulator, as_rows

OPTIONS_SCHEMA = ", ".join(f"float {name}" for name in DistillationOptions._fields)
native.library.define(
    f"distillation(Tensor logits, Tensor teacher, Tensor? weight, {OPTIONS_SCHEMA}) "
    "-> (Tensor losses, Tensor saved)"
)
native.library.define(
    "distillation_backward_(Tensor(a!) grad_logits, Tensor? logits, Tensor teacher, "
    f"Tensor grad_losses, Tensor saved, {OPTIONS_SCHEMA}) -> ()"
)
forward_op = torch.ops.pyutils.distillation.default
backward_op = torch.ops.pyutils.distillation_backward_.default

SAVED_FIELDS = 6  # for each row, as in csrc/common/distillation.h


def distillation(
    logits: Tensor, teacher: Tensor, weight: Tensor | None, options: DistillationOptions
) -> Tensor:
    path = native.choose_path(logits.device, logits, teacher, weight, op="distillation")
    if path == native.FALLBACK:
        return fallback.losses(logits, teacher, weight, options)
    rows = as_rows(logits)
    weight = None if weight is None else weight.reshape(rows.shape[:-1])
    losses, _ = forward_op(rows, teacher.reshape(rows.shape), weight, *options)
    return losses.view(logits.shape[:-1])


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*map(autograd.savable, inputs[:3]), output[1])
    ctx.options = DistillationOptions(*inputs[3:])


def _backward(ctx: Any, grad_losses: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    logits, teacher, weight, saved = ctx.saved_tensors
    path = native.choose_path(logits.device, op="distillation")
    if path == native.FALLBACK or autograd.wants_differentiable_backward(grad_losses):
        grad = fallback.differentiate(logits, teacher, weight, ctx.options, grad_losses)
    else:
        grad = torch.empty_like(logits)
        backward_op(grad, logits, teacher, grad_losses, saved, *ctx.options)
    return autograd.for_first_input(ctx, grad)


def _fake(logits: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    losses = logits.new_empty(logits.shape[:-1], dtype=accumulator(logits.dtype))
    return losses, losses.new_empty(*losses.shape, SAVED_FIELDS)


def _without_kernel(*arguments: Any) -> tuple[Tensor, Tensor]:
    logits, teacher, weight, *options = arguments
    losses = fallback.losses(logits, teacher, weight, DistillationOptions(*options))
    return losses.contiguous(), _fake(logits)[1].zero_()


autograd.register("distillation", _without_kernel, _fake, _setup_context, _backward)
