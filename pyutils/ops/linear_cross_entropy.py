"""A linear layer and its cross-entropy, over a chunk of tokens at a time.

A reduced loss has one upstream gradient, a number. So forward can work out the gradients while
it holds each chunk's logits, and backward only scales them: three matrix products, as in eager
mode. Where that does not apply, backward computes the logits again.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyutils._core import torch_compat
from pyutils.ops import autograd, native
from pyutils.ops import cross_entropy as fused
from pyutils.ops import cross_entropy_plain as plain
from pyutils.ops.cross_entropy_plain import NONE, Options, Weights

native.library.define(
    "linear_cross_entropy(Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor target, "
    "Tensor? grad_loss, bool[] wanted, int chunk_size, Tensor? weight, Tensor? token_weight, "
    "Tensor? normalizer, int ignore_index, int reduction, float smoothing, float z_loss, "
    "float softcap, bool skip_masked) "
    "-> (Tensor loss, Tensor grad_input, Tensor grad_weight, Tensor grad_bias)"
)
_op = torch.ops.pyutils.linear_cross_entropy.default

# Fewer rows than this leave a matrix product waiting on memory.
_FEWEST_ROWS = 256
_MOST_LOGITS = {"cpu": 2**25, "other": 2**28}


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    chunk_size: int,
    weights: Weights,
    options: Options,
) -> Tensor:
    """``input`` is 2-D, and a ``chunk_size`` of 0 chooses one."""
    layer = (input, linear_weight, linear_bias)
    if _needs_plain_version(*layer, target, *weights) or autograd.is_learned(weights.classes):
        return _unchunked(*layer, target, weights, options)
    if autograd.is_learned(weights.tokens) or autograd.is_learned(weights.normalizer):

        def row_losses(fixed: Weights, unreduced: Options) -> Tensor:
            return linear_cross_entropy(*layer, target, chunk_size, fixed, unreduced)

        return fused.with_learned_weights(row_losses, target, weights, options)
    # In float16 the gradients underflow without the loss scale, which only backward knows.
    early = options.reduction != NONE and input.dtype != torch.float16
    wanted = [early and autograd.is_learned(tensor) for tensor in layer]
    return _op(*layer, target, None, wanted, chunk_size, *weights, *options)[0]


def _needs_plain_version(*tensors: Tensor | None) -> bool:
    others = (t is not None and type(t) not in torch_compat.ORDINARY_TYPES for t in tensors)
    return any(others) or torch_compat.transform_is_active()


def _unchunked(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    weights: Weights,
    options: Options,
) -> Tensor:
    counted = plain.counted_rows(target, weights, options).unsqueeze(-1)
    logits = F.linear(torch.where(counted, input, 0), linear_weight, linear_bias)
    return plain.forward(logits, target, weights, options)[0]


def _rows_per_chunk(rows: int, classes: int, device: torch.device) -> int:
    most = _MOST_LOGITS.get(device.type, _MOST_LOGITS["other"]) // classes
    limit = max(min(most, rows // 8), _FEWEST_ROWS)
    chunks = max(-(-rows // limit), 1)
    return max(-(-rows // chunks), 1)


def _check_targets(target: Tensor, classes: int, ignore_index: int) -> None:
    wrong = ((target < 0) | (target >= classes)) & (target != ignore_index)
    if wrong.any():
        position = int(wrong.nonzero()[0])
        raise IndexError(
            f"target {int(target[position])} at position {position} is out of bounds for "
            f"{classes} classes (ignore_index is {ignore_index})"
        )


def _allocate(
    input: Tensor, linear_weight: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    # Sums over chunks are kept in the accumulator dtype.
    wide = plain.accumulator(input.dtype)
    return (
        input.new_zeros(input.shape if wanted[0] else 0),
        input.new_empty(linear_weight.shape if wanted[1] else 0, dtype=wide),
        input.new_zeros(linear_weight.shape[0] if wanted[2] else 0, dtype=wide),
    )


def _run(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    grad_loss: Tensor | None,
    wanted: Sequence[bool],
    chunk_size: int,
    *rest: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    weights, options = Weights(*rest[:3]), Options(*rest[3:])
    classes = linear_weight.shape[0]
    counted = plain.counted_rows(target, weights, options)
    if input.is_cpu:
        _check_targets(target, classes, options.ignore_index)
        rows = counted.nonzero().squeeze(1)
    else:
        # Counting the rows that matter would make the host wait for the device.
        rows = torch.arange(target.numel(), device=input.device)
    shares = plain.target_weights(target, weights, options, input.dtype)
    divisor = plain.denominator(shares, weights, options)
    upstream = divisor.new_ones(()) if grad_loss is None else grad_loss
    losses = divisor.new_zeros(target.shape)
    grad_input, grad_weight, grad_bias = _allocate(input, linear_weight, wanted)
    if not len(rows):
        return plain.reduce(losses, divisor, options), grad_input, grad_weight.zero_(), grad_bias

    chunk_size = min(chunk_size or _rows_per_chunk(len(rows), classes, input.device), len(rows))
    buffer = input.new_empty(chunk_size, classes)
    unreduced = options._replace(reduction=NONE)
    for number, chunk in enumerate(rows.split(chunk_size)):
        features, targets, logits = input[chunk], target[chunk], buffer[: len(chunk)]
        if not input.is_cpu:
            features.masked_fill_(~counted[chunk].unsqueeze(1), 0)  # they may hold NaN
        if linear_bias is None:
            torch.mm(features, linear_weight.T, out=logits)
        else:
            torch.addmm(linear_bias, features, linear_weight.T, out=logits)
        tokens = None if weights.tokens is None else weights.tokens[chunk]
        chunk_weights = Weights(weights.classes, tokens, None)
        losses[chunk], coefficients, _ = fused.forward(logits, targets, chunk_weights, unreduced)
        if not any(wanted):
            continue

        scale = upstream[chunk] if upstream.dim() else upstream
        saved = (
            targets,
            weights.classes,
            coefficients,
            divisor,
            options.softcap,
            options.skip_masked,
        )
        fused.backward_(grad_logits := logits, None, scale, *saved)
        if wanted[0]:
            grad_input[chunk] = torch.mm(grad_logits, linear_weight, out=torch.empty_like(features))
        if wanted[1]:
            _add_product(grad_weight, grad_logits.T, features, is_first=number == 0)
        if wanted[2]:
            grad_bias += grad_logits.sum(0)
    return plain.reduce(losses, divisor, options), grad_input, grad_weight, grad_bias


def _add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=0 if is_first else 1)
        return
    # In parts, or the product and its widened copy would each be as large as the weight.
    for total_part, left_part in zip(total.chunk(8), left.chunk(8), strict=True):
        (total_part.copy_ if is_first else total_part.add_)(left_part @ right)


def _run_without_autocast(input: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    # The caller has made autocast's casts, where autograd can see them.
    with torch._C._DisableAutocast():
        return _run(input, *rest)


def _fake(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    input, linear_weight, _, target, _, wanted = arguments[:6]
    shape = target.shape if Options(*arguments[10:]).reduction == NONE else ()
    loss = input.new_empty(shape, dtype=plain.accumulator(input.dtype))
    return loss, *_allocate(input, linear_weight, wanted)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    wanted, ctx.chunk_size = inputs[5:7]
    ctx.options = Options(*inputs[10:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:4], *inputs[7:10])
    is_complete = all(has or not needs for has, needs in zip(wanted, _needed(ctx), strict=True))
    ctx.early_grads = output[1:] if is_complete and inputs[4] is None else None


def _needed(ctx: Any) -> list[bool]:
    return list(ctx.needs_input_grad[:3])


def _backward(ctx: Any, grad_loss: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
    if grad_loss is None:
        return (None,) * 16
    saved = ctx.saved_tensors
    layer, target, weights = saved[:3], saved[3], Weights(*saved[4:])
    needed = _needed(ctx)
    # They are scaled in place and handed on, so a second backward pass has to compute its own.
    early_grads, ctx.early_grads = ctx.early_grads, None
    if autograd.wants_differentiable_backward(grad_loss):

        def loss_of(*layer: Any) -> Tensor:
            return _unchunked(layer[0], layer[1], layer[2], target, weights, ctx.options)

        grads = autograd.differentiate(loss_of, layer, grad_loss)
    elif early_grads is None:
        grads = _op(*layer, target, grad_loss, needed, ctx.chunk_size, *weights, *ctx.options)[1:]
    else:
        is_traced = type(grad_loss) is not Tensor
        grads = [grad * grad_loss if is_traced else grad.mul_(grad_loss) for grad in early_grads]
    dtype = layer[0].dtype
    return *[g.to(dtype) if n else None for g, n in zip(grads, needed, strict=True)], *[None] * 13


native.library.impl("linear_cross_entropy", _run_without_autocast, "CompositeExplicitAutograd")
torch.library.register_fake(_op, _fake, lib=native.library)
torch.library.register_autograd(_op, _backward, setup_context=_setup_context, lib=native.library)
