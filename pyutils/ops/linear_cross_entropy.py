"""A linear layer and its cross-entropy, over a chunk of tokens at a time.

A reduced loss has one upstream gradient, a number. So forward can work out the gradients while
it holds each chunk's logits, and backward only scales them: three matmuls, as in eager mode.
Where that does not apply, backward computes the logits again.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyutils.ops import cross_entropy as fused
from pyutils.ops import cross_entropy_plain as plain
from pyutils.ops import linear_chunks as chunks
from pyutils.ops.autograd import differentiate, is_learned, wants_differentiable_backward
from pyutils.ops.cross_entropy_plain import NONE, Options, Weights
from pyutils.ops.linear_chunks import Gradients, Layer, Plan, Rows
from pyutils.ops.linear_registration import register
from pyutils.ops.logits import accumulator, check_targets

_SIGNATURE = (
    f"({chunks.LAYER_SCHEMA}, Tensor target, Tensor? grad_loss, "
    "Tensor? weight, Tensor? token_weight, Tensor? normalizer, int ignore_index, int reduction, "
    f"float smoothing, float z_loss, float softcap, bool skip_masked, {chunks.PLAN_SCHEMA}) "
    f"-> (Tensor loss, {chunks.GRADIENTS_SCHEMA})"
)


class _Call(NamedTuple):
    """The op's arguments, in its order."""

    layer: Layer
    target: Tensor
    grad_loss: Tensor | None  # None stands for 1
    weights: Weights
    options: Options
    plan: Plan

    def dispatch(self) -> tuple[Tensor, Gradients]:
        layer, target, grad_loss, weights, options, plan = self
        loss, *grads = _op(*layer, target, grad_loss, *weights, *options, *plan)
        return loss, Gradients(*grads)

    def counted_rows(self) -> Tensor:
        return plain.counted_rows(self.target, self.weights, self.options)


def _unpack(arguments: tuple[Any, ...]) -> _Call:
    rest = iter(arguments)
    layer, target, grad_loss = chunks.take(Layer, rest), next(rest), next(rest)
    weights, options = chunks.take(Weights, rest), chunks.take(Options, rest)
    return _Call(layer, target, grad_loss, weights, options, Plan(*rest))


def linear_cross_entropy(
    layer: Layer, target: Tensor, weights: Weights, options: Options, plan: Plan
) -> Tensor:
    """The loss in the accumulator dtype. ``target`` and any token weights are 1-D."""
    if not chunks.supports(*layer, target, *weights) or is_learned(weights.classes):
        return _unchunked(layer, target, weights, options)
    if is_learned(weights.tokens) or is_learned(weights.normalizer):

        def row_losses(fixed: Weights, unreduced: Options) -> Tensor:
            return linear_cross_entropy(layer, target, fixed, unreduced, plan)

        return fused.with_learned_weights(row_losses, target, weights, options)
    # In float16 the gradients underflow without the loss scale, which only backward knows.
    if options.reduction != NONE and layer.input.dtype != torch.float16:
        plan = _early_plan(layer, plan)
    return _Call(layer, target, None, weights, options, plan).dispatch()[0]


def _early_plan(layer: Layer, plan: Plan) -> Plan:
    plan = chunks.plan_gradients(layer, plan, [is_learned(tensor) for tensor in layer])
    if (
        plan.is_one_chunk
        and not plan.drop_ignored
        and chunks.logits_are_smaller_than_sum(layer, plan)
    ):
        # Leaving two matmuls to backward saves it a pass over the weight's gradient.
        return Plan(plan.chunk_size, drop_ignored=False, wants_logits=True, is_one_chunk=True)
    return plan


def _unchunked(layer: Layer, target: Tensor, weights: Weights, options: Options) -> Tensor:
    logits = chunks.all_logits(layer, plain.counted_rows(target, weights, options))
    return plain.loss(logits, target, weights, options)


def _run(*arguments: Any) -> tuple[Tensor, ...]:
    layer, target, grad_loss, weights, options, plan = _unpack(arguments)
    if target.is_cpu:
        # The kernel would report a position within its chunk.
        check_targets(target, len(layer.weight), options.ignore_index)
    shares = plain.target_weights(target, weights, options, layer.input.dtype)
    divisor = plain.denominator(shares, weights, options)
    upstream = divisor.new_ones(()) if grad_loss is None else grad_loss
    losses = shares.zero_()
    unreduced = options._replace(reduction=NONE)

    def step(logits: Tensor, rows: Rows) -> None:
        targets, tokens = target[rows], None if weights.tokens is None else weights.tokens[rows]
        row_weights = Weights(weights.classes, tokens, None)
        losses[rows], coefficients, _ = fused.forward(logits, targets, row_weights, unreduced)
        if plan.wants_gradients:
            scale = upstream[rows] if upstream.dim() else upstream
            saved = (targets, weights.classes, coefficients, divisor)
            fused.backward_(logits, None, scale, *saved, options.softcap, options.skip_masked)

    grads = chunks.run(layer, plain.counted_rows(target, weights, options), plan, step)
    return plain.reduce(losses, divisor, options), *grads


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    call = _unpack(arguments)
    input = call.layer.input
    shape = call.target.shape if call.options.reduction == NONE else ()
    loss = input.new_empty(shape, dtype=accumulator(input.dtype))
    return loss, *chunks.allocate(call.layer, call.plan)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    layer, target, grad_loss, weights, ctx.options, plan = _unpack(inputs)
    _, *grads = output
    ctx.mark_non_differentiable(*grads)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*layer, target, *weights)
    ctx.plan = chunks.plan_gradients(layer, plan, ctx.needs_input_grad)
    is_complete = grad_loss is None and (plan.wants_logits or plan == ctx.plan)
    ctx.early_grads = Gradients(*grads) if is_complete else None
    ctx.stopped_at_logits = plan.wants_logits


def _backward(ctx: Any, grad_loss: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
    grads = [] if grad_loss is None else _layer_grads(ctx, grad_loss)
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


def _layer_grads(ctx: Any, grad_loss: Tensor) -> list[Tensor | None]:
    saved = iter(ctx.saved_tensors)
    layer, target, weights = chunks.take(Layer, saved), next(saved), Weights(*saved)
    call = _Call(layer, target, grad_loss, weights, ctx.options, ctx.plan)
    # They are scaled in place and handed on, so a second backward pass has to compute its own.
    early, ctx.early_grads = ctx.early_grads, None
    if wants_differentiable_backward(grad_loss):

        def loss_of(*tensors: Any) -> Tensor:
            return _unchunked(Layer(*tensors), target, weights, call.options)

        return differentiate(loss_of, layer, grad_loss)
    if early is None:
        return chunks.finish(call.dispatch()[1], call.plan)
    if ctx.stopped_at_logits:
        return chunks.finish_from_logits(
            early.logits, layer, call.counted_rows, call.plan, grad_loss
        )
    return chunks.finish(early, call.plan, grad_loss)


_op = register("linear_cross_entropy", _SIGNATURE, _run, _fake, _setup_context, _backward)
