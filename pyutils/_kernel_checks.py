"""Small cases of each op, held against torch in float64 on the CPU. None draws a random number."""

import functools
import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import pyutils
from pyutils._core.memory import is_oom_error
from pyutils.ops import native

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# Narrow rows, rows for a block, and rows that several blocks share. Odd widths are misaligned.
_SHAPES = ((9, 11), (5, 1003), (2, 16411))

# Results, each beside its exact value.
Comparisons = Iterator[tuple[Tensor, Tensor]]


def _values(shape: tuple[int, ...], dtype: torch.dtype, phase: float = 0) -> Tensor:
    steps = torch.arange(math.prod(shape), dtype=torch.float64, device="cpu")
    return (3 * torch.sin(0.7 * steps + phase)).view(shape).to(dtype)


def _indices(logits: Tensor) -> Tensor:
    rows = logits.select(1, 0)
    return torch.arange(rows.numel(), device="cpu").view(rows.shape) * 7 % logits.shape[1]


def _with_gradient(
    ours: Callable[..., Tensor], exact: Callable[..., Tensor], device: torch.device, *inputs: Tensor
) -> Comparisons:
    def run(function: Callable[..., Tensor], first: Tensor, *rest: Tensor) -> list[Tensor]:
        result = function(leaf := first.detach().requires_grad_(), *rest)
        return [result.detach(), *torch.autograd.grad(result.sum(), leaf)]

    widened = (x.double() if x.is_floating_point() else x for x in inputs)
    return zip(run(ours, *(x.to(device) for x in inputs)), run(exact, *widened), strict=True)


def _ema(device: torch.device, dtype: torch.dtype) -> Comparisons:
    sizes = [1, 7, 4099]
    weights = _values((sum(sizes),), dtype)
    for average_dtype in {dtype, torch.float32}:
        start = _values((sum(sizes),), average_dtype, phase=1)
        averages = start.to(device, copy=True)
        pyutils.ema_update_(averages.split(sizes), weights.to(device).split(sizes), 0.75)
        yield averages, start.double().lerp(weights.double(), 0.25)


def _cross_entropy(device: torch.device, dtype: torch.dtype) -> Comparisons:
    ours = functools.partial(pyutils.cross_entropy, label_smoothing=0.1)
    exact = functools.partial(F.cross_entropy, label_smoothing=0.1)
    for shape in (*_SHAPES, (2, 5, 37)):
        logits = _values(shape, dtype)
        probabilities = _values(shape, torch.float64, phase=1).softmax(1).to(dtype)
        for target in (_indices(logits), probabilities):
            yield from _with_gradient(ours, exact, device, logits, target)
    yield from _with_gradient(
        functools.partial(ours, softcap=2.0),
        lambda x, target: exact(2 * torch.tanh(x / 2), target),
        device,
        logits := _values(_SHAPES[1], dtype),
        _indices(logits),
    )


def _token_stats(device: torch.device, dtype: torch.dtype) -> Comparisons:
    def ours(logits: Tensor, target: Tensor) -> Tensor:
        log_prob, entropy, prediction = pyutils.token_stats(logits, target)
        return torch.stack(
            [log_prob, entropy, logits.detach().gather(1, prediction[:, None])[:, 0]]
        )

    def exact(logits: Tensor, target: Tensor) -> Tensor:
        log_p = logits.log_softmax(1)
        entropy = -(log_p.exp() * log_p).sum(1)
        return torch.stack(
            [log_p.gather(1, target[:, None])[:, 0], entropy, logits.detach().amax(1)]
        )

    for shape in _SHAPES:
        logits = _values(shape, dtype)
        yield from _with_gradient(ours, exact, device, logits, _indices(logits))


def _distillation(device: torch.device, dtype: torch.dtype) -> Comparisons:
    def exact(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
        log_p, log_t = student.log_softmax(1), teacher.log_softmax(1)
        divergence = functools.partial(F.kl_div, reduction="batchmean", log_target=True)
        if beta in (0, 1):
            return divergence(log_t, log_p) if beta else divergence(log_p, log_t)
        log_mix = log_p.exp().lerp(log_t.exp(), beta).log()
        return beta * divergence(log_mix, log_t) + (1 - beta) * divergence(log_mix, log_p)

    for shape in _SHAPES:
        inputs = _values(shape, dtype), _values(shape, dtype, phase=1)
        for beta in (0, 0.25, 1):
            ours = functools.partial(pyutils.distillation_loss, beta=beta)
            yield from _with_gradient(ours, functools.partial(exact, beta=beta), device, *inputs)


def _pad(device: torch.device, dtype: torch.dtype) -> Comparisons:
    for step in ((), (8,)):
        rows = _values((40, *step), dtype).split([3, 0, 32, 5])
        padded = pyutils.pad_sequence([row.to(device) for row in rows], True, 7.0)
        yield padded, torch.nn.utils.rnn.pad_sequence(list(rows), True, 7.0).double()


CASES = {
    "ema": _ema,
    "cross_entropy": _cross_entropy,
    "token_stats": _token_stats,
    "distillation": _distillation,
    "pad": _pad,
}


def _agrees(result: Tensor, exact: Tensor, dtype: torch.dtype) -> bool:
    """Allows for the arithmetic, relative to the largest value, and for rounding the result."""
    arithmetic = 1e-12 if result.dtype == dtype == torch.float64 else 1e-5
    stored = torch.finfo(result.dtype)
    bound = arithmetic * exact.abs().max() + stored.eps * (exact.abs() + stored.tiny)
    return result.shape == exact.shape and bool(((result.cpu() - exact).abs() <= bound).all())


def find_fault(
    op: str, device: torch.device, dtypes: tuple[torch.dtype, ...] = DTYPES
) -> str | None:
    """Say how ``op`` fails on ``device`` in the first dtype in which it does."""
    for dtype in dtypes:
        try:
            if not all(_agrees(*pair, dtype) for pair in CASES[op](device, dtype)):
                return f"{op} disagrees with torch in {dtype}"
        except RuntimeError as error:
            if is_oom_error(error):
                raise
            return f"{op} cannot run in {dtype} ({error})"
    return None


native.kernel_checks.update({op: functools.partial(find_fault, op) for op in CASES})
