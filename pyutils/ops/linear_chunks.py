"""A linear layer over a chunk of tokens at a time, forward and backward, for any per-token loss."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyutils.ops.autograd import is_learned
from pyutils.ops.logits import accumulator
from pyutils.ops.native import on_huge_pages

# Fewer rows than this leave a matmul waiting on memory.
_FEWEST_ROWS = 256
_MOST_LOGITS_ON_CPU = 2**25
_MOST_LOGITS_ELSEWHERE = 2**28
# Fewer logits than this are not worth a call to the fallback.
_FEWEST_LOGITS = 2**15
# On the CPU, float32 logits are made sooner a block of classes at a time, which stays in cache.
_CLASSES_PER_THREAD = 512


class Layer(NamedTuple):
    input: Tensor  # (tokens, width)
    weight: Tensor  # (classes, width)
    bias: Tensor | None


class ChunkPlan(NamedTuple):
    """How to go through the tokens, and which gradients to return."""

    chunk_size: int  # 0 chooses one
    drop_ignored: bool
    wants_input: bool = False
    wants_weight: bool = False
    wants_bias: bool = False
    wants_logits: bool = False  # needs one chunk, with no token dropped
    is_one_chunk: bool = False  # so a 16-bit weight's gradient needs no float32 sum

    @property
    def wants_gradients(self) -> bool:
        return self.wants_input or self.wants_weight or self.wants_bias or self.wants_logits


class Gradients(NamedTuple):
    """Those that are not wanted are empty. Sums over chunks have the accumulator dtype."""

    input: Tensor
    weight: Tensor
    bias: Tensor
    logits: Tensor


# Which tokens some logits belong to, as an index into anything that has a row for each token.
Rows = slice | Tensor


def plan_gradients(layer: Layer, plan: ChunkPlan, needs_grad: Sequence[bool]) -> ChunkPlan:
    """The plan for an op whose arguments, a layer first, need these gradients."""
    wants_input, wants_weight, wants_bias, *_ = needs_grad
    plan = ChunkPlan(plan.chunk_size, plan.drop_ignored, wants_input, wants_weight, wants_bias)
    if not _trains_16_bits(layer, plan):
        return plan
    # This sets a dtype, so it goes by shapes alone, however many tokens are then dropped.
    fits = _holds(layer.input.shape[0] <= (plan.chunk_size or _FEWEST_ROWS))
    if not (fits or plan.chunk_size):
        fits = _logits_are_smaller_than_sum(layer, plan)
    return plan._replace(is_one_chunk=fits)


def plan_early_gradients(layer: Layer, plan: ChunkPlan) -> ChunkPlan:
    """The plan for a forward pass that knows its upstream gradient, up to a factor."""
    plan = plan_gradients(layer, plan, [is_learned(tensor) for tensor in layer])
    if plan.is_one_chunk and not plan.drop_ignored and _logits_are_smaller_than_sum(layer, plan):
        # Leaving two matmuls to backward saves it a pass over the weight's gradient.
        return ChunkPlan(plan.chunk_size, drop_ignored=False, wants_logits=True, is_one_chunk=True)
    return plan


def _logits_are_smaller_than_sum(layer: Layer, plan: ChunkPlan) -> bool:
    """Whether all the logits take less memory than a float32 sum of a 16-bit weight's gradient."""
    # The CPU leaves some room for the workspace of its matmuls.
    halves = 3 if layer.input.is_cpu else 4
    return _holds(2 * layer.input.shape[0] <= halves * _rows_in_weight(layer, plan))


def all_logits(layer: Layer, counted: Tensor) -> Tensor:
    """The logits in one piece, for autograd to differentiate."""
    return F.linear(torch.where(counted.unsqueeze(-1), layer.input, 0), layer.weight, layer.bias)


def run(
    layers: Sequence[Layer],
    counted: Tensor,
    plan: ChunkPlan,
    step: Callable[..., None],
    is_fallback: bool,
) -> Gradients:
    """Call ``step(rows, *each layer's logits)``, and pass the gradient that it leaves in the first
    layer's logits back through that layer. Tokens that are not ``counted`` may be left out.
    """
    layer, *frozen = layers
    input, weight, _ = layer
    kept = _dropping_ignored(counted) if plan.drop_ignored else None
    tokens = len(counted if kept is None else kept)
    if not tokens:
        return Gradients(*(grad.zero_() for grad in allocate(layer, plan)))

    def rows_between(start: int, stop: int) -> Rows:
        return slice(start, stop) if kept is None else kept[start:stop]

    chunk_size = _rows_per_chunk(layer, plan, tokens)
    # The fallback makes several float32 copies of its logits, so it takes a chunk in parts.
    parts = 8 if is_fallback else 1
    step_size = max(_ceil_div(chunk_size, parts), _FEWEST_LOGITS // len(weight))
    # Where they can be, gradients are allocated late, once the first temporaries have gone.
    grad_input = input.new_empty(input.shape if plan.wants_input and kept is None else 0)
    grad_weight = input.new_empty(0, dtype=_weight_sum_dtype(layer, plan))
    grad_bias = _empty_bias_sum(layer, plan).zero_()
    buffers = [on_huge_pages(each.input.new_empty(chunk_size, len(weight))) for each in layers]

    for start in range(0, tokens, chunk_size):
        stop = min(start + chunk_size, tokens)
        rows = rows_between(start, stop)
        features = input[rows]
        logits = _project(features, layer, buffers[0])
        others = [_project(each.input[rows], each, buffers[1]) for each in frozen]
        for first in range(start, stop, step_size):
            last = min(first + step_size, stop)
            part = slice(first - start, last - start)
            step(rows_between(first, last), logits[part], *(each[part] for each in others))

        if plan.wants_weight:
            if not plan.drop_ignored:
                # Ignored tokens may hold NaN. The rows of their gradient are not in use yet.
                spare = grad_input[rows] if plan.wants_input else None
                mask, zero = counted[rows].unsqueeze(1), input.new_zeros(())
                features = torch.where(mask, features, zero, out=spare)
            if start == 0:
                grad_weight = on_huge_pages(grad_weight.new_empty(weight.shape))
            _add_matmul(grad_weight, logits.T, features, is_first=start == 0)
        if plan.wants_bias:
            grad_bias += logits.sum(0)
        if plan.wants_input and kept is None:
            torch.mm(logits, weight, out=grad_input[rows])
        elif plan.wants_input:
            torch.mm(logits, weight, out=features)
            if stop == tokens:
                logits = buffers[0] = input.new_empty(0)  # a lone chunk makes room for the gradient
            if start == 0:
                grad_input = input.new_zeros(input.shape)
            grad_input[rows] = features
    grad_logits = buffers[0] if plan.wants_logits else input.new_empty(0)
    return Gradients(grad_input, grad_weight, grad_bias, grad_logits)


def _project(features: Tensor, layer: Layer, buffer: Tensor) -> Tensor:
    out, (_, weight, bias) = buffer[: len(features)], layer
    is_blocked = out.is_cpu and out.dtype == torch.float32
    size = _CLASSES_PER_THREAD * torch.get_num_threads() if is_blocked else len(weight)
    for block in (slice(start, start + size) for start in range(0, len(weight), size)):
        if bias is None:
            torch.mm(features, weight[block].T, out=out[:, block])
        else:
            torch.addmm(bias[block], features, weight[block].T, out=out[:, block])
    return out


def allocate(layer: Layer, plan: ChunkPlan) -> Gradients:
    """Uninitialised tensors like those that ``run`` returns."""
    input, weight, _ = layer
    sum_dtype = _weight_sum_dtype(layer, plan)
    return Gradients(
        input.new_empty(input.shape if plan.wants_input else 0),
        input.new_empty(weight.shape if plan.wants_weight else 0, dtype=sum_dtype),
        _empty_bias_sum(layer, plan),
        input.new_empty((input.shape[0], weight.shape[0]) if plan.wants_logits else 0),
    )


def finish(grads: Gradients, plan: ChunkPlan, scale: Tensor | None = None) -> list[Tensor | None]:
    """The layer's gradients in its own dtype, times any 0-d ``scale``. Overwrites ``grads``."""
    dtype = grads.input.dtype
    wanted = (plan.wants_input, plan.wants_weight, plan.wants_bias)
    return [
        (grad.to(dtype) if scale is None else _scaled(grad, scale, dtype)) if is_wanted else None
        for grad, is_wanted in zip((grads.input, grads.weight, grads.bias), wanted, strict=True)
    ]


def finish_from_logits(
    grad_logits: Tensor, layer: Layer, counted: Tensor, plan: ChunkPlan, scale: Tensor
) -> list[Tensor | None]:
    """Like ``finish``, with no pass over the weight's gradient: the input takes the scale."""
    dtype = grad_logits.dtype
    features = _scaled(torch.where(counted.unsqueeze(1), layer.input, 0), scale, dtype)
    grad_weight = grad_logits.T @ features if plan.wants_weight else None
    del features
    grad_input = _scaled(grad_logits @ layer.weight, scale, dtype) if plan.wants_input else None
    grad_bias = _scaled(grad_logits.sum(0), scale, dtype) if plan.wants_bias else None
    return [grad_input, grad_weight, grad_bias]


def _holds(condition: bool) -> bool:
    """False where a compiler cannot know, as for a number of tokens that depends on data."""
    if type(condition) is bool and not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

    return guard_or_false(condition)


def _dropping_ignored(counted: Tensor) -> Tensor | None:
    """The positions of the counted tokens, or None for all of them. The host waits for this."""
    kept = counted.nonzero().squeeze(1)
    return None if len(kept) == len(counted) else kept


def _trains_16_bits(layer: Layer, plan: ChunkPlan) -> bool:
    return plan.wants_weight and layer.weight.itemsize == 2


def _rows_in_weight(layer: Layer, plan: ChunkPlan) -> int:
    """The size of a chunk that takes as much memory as the weight."""
    classes, width = layer.weight.shape
    copies_input = plan.drop_ignored or not plan.wants_input
    return classes * width // (classes + width) if copies_input else width


def _rows_per_chunk(layer: Layer, plan: ChunkPlan, tokens: int) -> int:
    if plan.is_one_chunk:
        return tokens
    if plan.chunk_size:
        return min(plan.chunk_size, tokens)
    most_logits = _MOST_LOGITS_ON_CPU if layer.input.is_cpu else _MOST_LOGITS_ELSEWHERE
    limit = max(min(most_logits // len(layer.weight), tokens // 8), _FEWEST_ROWS)
    if _trains_16_bits(layer, plan) and _matmul_can_widen(layer.input):
        # Each chunk reads and writes the whole sum, so few are best. Casting the sum will need
        # this much memory in any case.
        limit = max(limit, _rows_in_weight(layer, plan))
    return _ceil_div(tokens, _ceil_div(tokens, limit))


def _weight_sum_dtype(layer: Layer, plan: ChunkPlan) -> torch.dtype:
    return layer.weight.dtype if plan.is_one_chunk else accumulator(layer.weight.dtype)


def _empty_bias_sum(layer: Layer, plan: ChunkPlan) -> Tensor:
    classes = layer.weight.shape[0] if plan.wants_bias else 0
    return layer.input.new_empty(classes, dtype=accumulator(layer.input.dtype))


def _matmul_can_widen(like: Tensor) -> bool:
    """Whether torch can add a product of matrices like this 16-bit one to a float32 tensor."""
    if not like.is_cuda or torch.version.hip is not None:
        return False
    if like.dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.cuda.get_device_capability(like.device) >= (8, 0)


def _add_matmul(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    beta = 0 if is_first else 1
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=beta)
    elif _matmul_can_widen(left):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    else:
        # In parts, or the product and its widened copy would each be as large as the weight.
        for total_part, left_part in zip(total.chunk(8), left.chunk(8), strict=True):
            add = total_part.copy_ if is_first else total_part.add_
            add(left_part @ right)


def _scaled(grad: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """``grad * scale`` in ``dtype``. It may overwrite ``grad``."""
    # On a GPU, a 0-d scale would be rounded to the dtype of a 16-bit gradient. A 1-d one is not.
    if type(scale) is not Tensor:  # traced, and the compiler plans the memory
        return (grad * scale.view(1)).to(dtype)
    if grad.is_cpu:
        # Mixing dtypes would make a float32 temporary here.
        return grad.mul_(scale).to(dtype)
    out = grad if grad.dtype == dtype else torch.empty_like(grad, dtype=dtype)
    return torch.mul(grad, scale.view(1), out=out)


def _ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
