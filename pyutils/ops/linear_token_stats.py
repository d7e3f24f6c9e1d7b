"""A linear layer and its token statistics, over a chunk of tokens at a time.

Each token has its own upstream gradients, so backward computes the logits again. It summarises
them again too: a matmul of another shape may round them differently than forward's did.
"""

from typing import Any, NamedTuple

from torch import Tensor

from pyutils.ops import linear_chunks as chunks
from pyutils.ops import token_stats as stats
from pyutils.ops import token_stats_plain
from pyutils.ops.autograd import differentiate, wants_differentiable_backward
from pyutils.ops.linear_chunks import Gradients, Layer, Plan, Rows
from pyutils.ops.linear_registration import register
from pyutils.ops.logits import accumulator, check_targets
from pyutils.ops.token_stats_plain import StatsOptions

_SIGNATURE = (
    f"({chunks.LAYER_SCHEMA}, Tensor target, Tensor? grad_log_prob, "
    "Tensor? grad_entropy, int ignore_index, float temperature, float softcap, "
    f"{chunks.PLAN_SCHEMA}) "
    f"-> (Tensor log_prob, Tensor entropy, Tensor prediction, {chunks.GRADIENTS_SCHEMA})"
)

Stats = tuple[Tensor, Tensor, Tensor]


class _Call(NamedTuple):
    """The op's arguments, in its order."""

    layer: Layer
    target: Tensor
    grad_log_prob: Tensor | None  # None stands for 0
    grad_entropy: Tensor | None
    options: StatsOptions
    plan: Plan

    def dispatch(self) -> tuple[Stats, Gradients]:
        layer, target, grad_log_prob, grad_entropy, options, plan = self
        results = _op(*layer, target, grad_log_prob, grad_entropy, *options, *plan)
        log_prob, entropy, prediction, *grads = results
        return (log_prob, entropy, prediction), Gradients(*grads)


def _unpack(arguments: tuple[Any, ...]) -> _Call:
    rest = iter(arguments)
    layer, target = chunks.take(Layer, rest), next(rest)
    grad_log_prob, grad_entropy, options = next(rest), next(rest), chunks.take(StatsOptions, rest)
    return _Call(layer, target, grad_log_prob, grad_entropy, options, Plan(*rest))


def linear_token_stats(layer: Layer, target: Tensor, options: StatsOptions, plan: Plan) -> Stats:
    """Log-probabilities, entropies and predictions. ``target`` has K ids for each token."""
    if not chunks.supports(*layer, target):
        return _unchunked(layer, target, options)
    return _Call(layer, target, None, None, options, plan).dispatch()[0]


def counted_rows(target: Tensor, options: StatsOptions) -> Tensor:
    return (target != options.ignore_index).any(-1)


def _unchunked(layer: Layer, target: Tensor, options: StatsOptions) -> Stats:
    logits = chunks.all_logits(layer, counted_rows(target, options))
    log_prob, entropy, prediction, _ = token_stats_plain.forward(logits, target, options)
    return log_prob, entropy, prediction


def _stats_of_ignored_tokens(layer: Layer, target: Tensor) -> Stats:
    log_prob = target.new_zeros(target.shape, dtype=accumulator(layer.input.dtype))
    tokens = target.shape[:1]
    return log_prob, log_prob.new_zeros(tokens), target.new_full(tokens, -1)


def _run(*arguments: Any) -> tuple[Tensor, ...]:
    layer, target, grad_log_prob, grad_entropy, options, plan = _unpack(arguments)
    if target.is_cpu:
        # The kernel would report a position within its chunk.
        check_targets(target, len(layer.weight), options.ignore_index)
    log_prob, entropy, prediction = _stats_of_ignored_tokens(layer, target)

    def step(logits: Tensor, rows: Rows) -> None:
        targets = target[rows]
        log_prob[rows], entropy[rows], prediction[rows], saved = stats.forward(
            logits, targets, options
        )
        if plan.wants_gradients:
            row_grad_log_prob = None if grad_log_prob is None else grad_log_prob[rows]
            row_grad_entropy = None if grad_entropy is None else grad_entropy[rows]
            stats.backward_(
                logits, None, row_grad_log_prob, row_grad_entropy, targets, saved, options
            )

    grads = chunks.run(layer, counted_rows(target, options), plan, step)
    return log_prob, entropy, prediction, *grads


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    call = _unpack(arguments)
    results = _stats_of_ignored_tokens(call.layer, call.target)
    return *results, *chunks.allocate(call.layer, call.plan)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    call = _unpack(inputs)
    _log_prob, _entropy, *others = output
    ctx.mark_non_differentiable(*others)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*call.layer, call.target)
    ctx.options = call.options
    ctx.plan = chunks.plan_gradients(call.layer, call.plan, ctx.needs_input_grad)


def _backward(
    ctx: Any, grad_log_prob: Tensor | None, grad_entropy: Tensor | None, *unused: None
) -> tuple[Tensor | None, ...]:
    saved = iter(ctx.saved_tensors)
    layer, target = chunks.take(Layer, saved), next(saved)
    grads: list[Tensor | None]
    if grad_log_prob is None and grad_entropy is None:
        grads = []
    elif wants_differentiable_backward(grad_log_prob, grad_entropy):

        def stats_of(*tensors: Any) -> tuple[Tensor, Tensor]:
            log_prob, entropy, _ = _unchunked(Layer(*tensors), target, ctx.options)
            return log_prob, entropy

        grads = differentiate(stats_of, layer, (grad_log_prob, grad_entropy))
    else:
        call = _Call(layer, target, grad_log_prob, grad_entropy, ctx.options, ctx.plan)
        grads = chunks.finish(call.dispatch()[1], ctx.plan)
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


_op = register("linear_token_stats", _SIGNATURE, _run, _fake, _setup_context, _backward)
