"""The wrapper that fuses a per-token loss with the linear layer before it.

A reduced loss has one upstream gradient, a number. So forward can work out the layer's gradients
early, while it holds each chunk's logits, and backward only scales them: three matmuls, as in
eager mode. Where that does not apply, backward computes the logits and their loss again.
"""

from collections.abc import Callable, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from pyutils._core import torch_compat
from pyutils._core.layout import check_strided
from pyutils.ops import autograd, native
from pyutils.ops import linear_chunks as chunks
from pyutils.ops.linear_chunks import ChunkPlan, Gradients, Layer, Rows
from pyutils.ops.logits import MEAN, NONE, Weights, accumulator, denominator, reduce, weighted

Grads = Sequence[Tensor | None]

_ARGUMENTS = (
    "Tensor input, Tensor linear_weight, Tensor? linear_bias, "
    "Tensor? frozen_input, Tensor? frozen_weight, Tensor? frozen_bias, "
    "Tensor target, Tensor counted, Tensor? token_weight, Tensor? divisor, int chunk_size, "
    + ", ".join(f"bool {name}" for name in ChunkPlan._fields[1:])
)
_NO_LAYER = Layer._make([None] * 3)


class Tokens(NamedTuple):
    target: Tensor  # what the loss needs to know of each token; its first result has this shape
    counted: Tensor  # the results and the gradient must be 0 for any other token
    weight: Tensor | None = None
    divisor: Tensor | None = None  # with one, the op returns the weighted sum divided by it


class _Call(NamedTuple):
    """The op's arguments, in its order."""

    layer: Layer
    frozen: Layer
    tokens: Tokens
    plan: ChunkPlan
    grads: Grads  # of each result
    options: Sequence[Any]

    @property
    def layers(self) -> list[Layer]:
        return [layer for layer in self[:2] if layer.input is not None]


class LinearLoss:
    """Defines the op ``linear_<name>``, with its autograd, from one function of a chunk's logits.

    That is ``function(path, grads, logits, [frozen layer's logits], target, *options)``, and it
    returns per-token results. On the fallback path, autograd differentiates them. On any other it
    runs the kernels of ``name``, and overwrites the logits with their gradient if ``grads``, one
    for each result, is not empty.

    Args:
        options: Their schema.
        other_results: The dtype of each result after the first, or None for the accumulator's.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Sequence[Tensor]],
        options: str,
        **other_results: torch.dtype | None,
    ) -> None:
        self._name, self._function, self._other_dtypes = name, function, [*other_results.values()]
        results, library = ["result", *other_results], native.library
        self._count = len(results)
        grads = ", ".join(f"Tensor? grad_{result}" for result in results)
        returns = ", ".join(["Tensor"] * (self._count + len(Gradients._fields)))
        library.define(f"linear_{name}({_ARGUMENTS}, {grads}, {options}) -> ({returns})")
        library.impl(f"linear_{name}", self._run, "CompositeExplicitAutograd")
        self._op = getattr(torch.ops.pyutils, f"linear_{name}").default
        torch.library.register_fake(self._op, self._fake, lib=library)
        torch.library.register_autograd(
            self._op, self._backward, setup_context=self._setup_context, lib=library
        )
        register_flop_formula(self._op.overloadpacket, get_raw=True)(self._flops)

    def per_token(
        self, layers: Sequence[Layer], tokens: Tokens, plan: ChunkPlan, options: Sequence[Any]
    ) -> Sequence[Tensor]:
        """The function's results, for tokens of any shape. A second layer is frozen."""
        shape, count = tokens.counted.shape, tokens.counted.numel()

        def flat(values: Any) -> Any:
            return values if values is None else values.reshape(count, *values.shape[len(shape) :])

        layer, frozen = [Layer(flat(x), w, b) for x, w, b in (*layers, _NO_LAYER)[:2]]
        tokens = Tokens(
            flat(tokens.target), flat(tokens.counted), flat(tokens.weight), tokens.divisor
        )
        call = _Call(layer, frozen, tokens, plan, [None] * self._count, options)
        others = [option for option in options if isinstance(option, Tensor)]
        tensors = (*layer, *frozen, *tokens, *others)
        # The loop is an opaque op, which has gradients only for the layer.
        is_hidden = autograd.has_subclass(*tensors) or torch_compat.transform_is_active()
        if is_hidden or autograd.is_learned(*others):
            results = self._unchunked(call)
        elif tokens.divisor is None or layer.input.dtype == torch.float16:
            # In float16, early gradients would underflow: only backward knows the loss scale.
            results = self._op(*chain(*call))[: self._count]
        else:
            early = chunks.plan_early_gradients(layer, plan)
            results = self._op(*chain(*call._replace(plan=early)))[:1]
        if tokens.divisor is not None:
            return results
        return [result.view(shape + result.shape[1:]) for result in results]

    def loss(
        self,
        layers: Sequence[Layer],
        tokens: Tokens,
        plan: ChunkPlan,
        options: Sequence[Any],
        shares: Tensor,
        weights: Weights,
        reduction: int,
    ) -> Tensor:
        """The function's only result, weighted and reduced."""
        if reduction == NONE or autograd.is_learned(*weights):
            (losses,) = self.per_token(layers, tokens, plan, options)
            return reduce(losses, shares, weights, reduction)
        divisor = denominator(shares, weights) if reduction == MEAN else shares.new_ones(())
        tokens = Tokens(tokens.target, tokens.counted, weights.tokens, divisor)
        return self.per_token(layers, tokens, plan, options)[0]

    def _unchunked(self, call: _Call) -> Sequence[Tensor]:
        target, counted = call.tokens[:2]
        logits = [chunks.all_logits(layer, counted) for layer in call.layers]
        results = self._function(native.FALLBACK, (), *logits, target, *call.options)
        return _reduced(results, call.tokens)

    def _unpack(self, arguments: Sequence[Any]) -> _Call:
        rest = iter(arguments)
        groups: Any = (Layer, Layer, Tokens, ChunkPlan)
        named: Any = [group._make(islice(rest, len(group._fields))) for group in groups]
        return _Call._make([*named, tuple(islice(rest, self._count)), tuple(rest)])

    def _zeros(self, call: _Call) -> list[Tensor]:
        (target, counted), wide = call.tokens[:2], accumulator(call.layer.input.dtype)
        others = [counted.new_zeros(counted.shape, dtype=x or wide) for x in self._other_dtypes]
        return [target.new_zeros(target.shape, dtype=wide), *others]

    def _run(self, *arguments: Any) -> tuple[Tensor, ...]:
        layer, frozen, tokens, plan, grads, options = call = self._unpack(arguments)
        path, results = native.choose_path(layer.input.device, op=self._name), self._zeros(call)
        if frozen.weight is not None:  # FSDP2 may have freed it between forward and backward
            check_strided("the frozen layer's weight", frozen.weight)
        if tokens.divisor is not None:
            grads = [
                weighted((1 if grads[0] is None else grads[0]) / tokens.divisor, tokens.weight)
            ]

        def step(rows: Rows, logits: Tensor, *frozen_logits: Tensor) -> None:
            rest = (*frozen_logits, tokens.target[rows], *options)
            upstream = [x if x is None or not x.dim() else x[rows] for x in grads]
            found: Sequence[Tensor]
            if path == native.FALLBACK and plan.wants_gradients:
                found = _backpropagate_(
                    lambda x: self._function(path, (), x, *rest), logits, upstream
                )
            else:
                found = self._function(
                    path, upstream if plan.wants_gradients else (), logits, *rest
                )
            for result, values in zip(results, found, strict=True):
                result[rows] = values

        with torch_compat.below_autograd(), autograd.without_autocast(layer.input.device):
            gradients = chunks.run(call.layers, tokens.counted, plan, step, path == native.FALLBACK)
        return *_reduced(results, tokens), *gradients

    def _fake(self, *arguments: Any) -> tuple[Tensor, ...]:
        call = self._unpack(arguments)
        return *_reduced(self._zeros(call), call.tokens), *chunks.allocate(call.layer, call.plan)

    def _flops(self, *arguments: Any, out_val: object = None) -> int:
        call = self._unpack(arguments)
        plan, counted = call.plan, call.tokens.counted
        is_known = plan.drop_ignored and not (counted.is_meta or autograd.has_subclass(counted))
        products = [layer.weight for layer in call.layers]
        products += [call.layer.weight] * (plan.wants_input + plan.wants_weight)
        tokens = int(counted.sum()) if is_known else counted.shape[0]
        return 2 * tokens * sum(weight.numel() for weight in products)

    def _setup_context(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        call, early = self._unpack(inputs), Gradients(*output[self._count :])
        ctx.mark_non_differentiable(*early)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(autograd.savable(x) for x in inputs if isinstance(x, Tensor)))
        ctx.arguments = [Tensor if isinstance(x, Tensor) else x for x in inputs]
        ctx.plan = chunks.plan_gradients(call.layer, call.plan, ctx.needs_input_grad)
        is_early = call.tokens.divisor is not None and call.grads[0] is None
        ctx.early = (
            early if is_early and (call.plan.wants_logits or call.plan == ctx.plan) else None
        )

    def _backward(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, grads = iter(ctx.saved_tensors), grads[: self._count]
        call = self._unpack([next(saved) if x is Tensor else x for x in ctx.arguments])
        # They are scaled in place and handed on, so a second backward pass has to compute its own.
        early, ctx.early = ctx.early, None
        if all(grad is None for grad in grads):
            found = []
        elif autograd.wants_differentiable_backward(*grads):
            found = autograd.differentiate(
                lambda *layer: self._unchunked(call._replace(layer=Layer(*layer))),
                call.layer,
                grads,
            )
        elif early is None:
            outputs = self._op(*chain(*call._replace(plan=ctx.plan, grads=grads)))
            found = chunks.finish(Gradients(*outputs[self._count :]), ctx.plan)
        elif call.plan.wants_logits:
            assert grads[0] is not None
            counted = call.tokens.counted
            found = chunks.finish_from_logits(early.logits, call.layer, counted, ctx.plan, grads[0])
        else:
            found = chunks.finish(early, ctx.plan, grads[0])
        return autograd.for_first_input(ctx, *found)


def _reduced(results: Sequence[Tensor], tokens: Tokens) -> Sequence[Tensor]:
    if tokens.divisor is None:
        return results
    return [weighted(results[0], tokens.weight).sum() / tokens.divisor]


def _backpropagate_(
    function: Callable[[Tensor], Sequence[Tensor]], logits: Tensor, grads: Grads
) -> list[Tensor]:
    """The function's results. Autograd then overwrites the logits with their gradient."""
    # Leaving inference mode is the public way to turn autograd back on inside an op. The hooks
    # shield this short-lived graph from any others, such as activation checkpointing's.
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), hooks:
        leaf = autograd.savable(logits).detach().requires_grad_()
        results = function(leaf)
        used = [(x, g.expand_as(x)) for x, g in zip(results, grads, strict=True) if g is not None]
        (grad,) = torch.autograd.grad([x for x, _ in used], leaf, [g for _, g in used])
    logits.copy_(grad)
    return [result.detach() for result in results]
