"""Logits of shape (outer, inner, classes) for the emulated kernels."""

import math

import torch

from tests.cuda.emulator import DTYPE_CODES, at_offset

IGNORED = -100


def random_logits(*shape, dtype=torch.float32):
    return (2 * torch.randn(shape, dtype=torch.float64)).to(dtype)


def classes_first(batch, pixels, classes, dtype=torch.float32):
    return random_logits(batch, classes, pixels, dtype=dtype).transpose(1, 2)


LAYOUTS = {
    "contiguous": lambda: random_logits(2, 5, 45, dtype=torch.bfloat16),
    "unaligned": lambda: at_offset(random_logits(2, 5, 45, dtype=torch.bfloat16), 1),
    "shifted": lambda: random_logits(2, 6, 45, dtype=torch.bfloat16)[:, :-1],
    "every other class": lambda: random_logits(2, 5, 89, dtype=torch.bfloat16)[..., ::2],
    "classes first": lambda: classes_first(2, 5, 45, torch.bfloat16),
}


def describe(logits, softcap):
    """The fields of a ``Logits``."""
    outer, inner, classes = logits.shape
    layout = (outer * inner, max(inner, 1), classes, *logits.stride())
    return logits, DTYPE_CODES[logits.dtype], *layout, softcap


def output(logits, *shape):
    return torch.full(shape, math.nan, dtype=torch.promote_types(logits.dtype, torch.float32))


def assert_gradient(grad, expected, term_size):
    """Allows 32 roundings of each row's largest term, and one into the gradient's dtype."""
    arithmetic = 32 * torch.finfo(torch.promote_types(grad.dtype, torch.float32)).eps
    stored = torch.finfo(grad.dtype)
    bound = arithmetic * term_size[..., None] + stored.eps / 2 * (expected.abs() + stored.tiny)
    assert ((grad.double() - expected).abs() <= bound).all()
