"""Calls the emulated cross-entropy, and holds it against its definition in float64."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tests.cuda.emulator import DTYPE_CODES
from tests.cuda.logits import IGNORED, assert_gradient, describe, output

REDUCTIONS = ["none", "mean", "sum"]


@dataclass
class Loss:
    """One call, on (outer, inner, classes) logits. A floating target is probabilities."""

    logits: Tensor
    target: Tensor
    reduction: str = "mean"
    smoothing: float = 0.1
    z_loss: float = 0.0
    softcap: float = 0.0
    class_weight: Tensor | None = None
    token_weight: Tensor | None = None
    normalizer: Tensor | None = None
    skip_masked: bool = False
    ignore_index: int = IGNORED
    launches: list = field(default_factory=list)

    def output(self, *shape):
        return output(self.logits, *shape)

    def _input(self):
        target = (self.target, None, 0, 0, 0, 0)
        if self.target.is_floating_point():
            target = (None, self.target, DTYPE_CODES[self.target.dtype], *self.target.stride())
        return *describe(self.logits, self.softcap), *target, self.class_weight, self.skip_masked

    def forward(self, emulator):
        row_loss = self.output(*self.logits.shape[:-1])
        loss = None if self.reduction == "none" else self.output()
        self.saved = (self.output(4, row_loss.numel()), self.output())
        self.launches += emulator.launches(
            "cross_entropy_forward",
            *self._input(),
            *(self.token_weight, self.normalizer, self.ignore_index),
            *(REDUCTIONS.index(self.reduction), self.smoothing, self.z_loss),
            *(row_loss, self.saved[0], loss, self.saved[1]),
        )
        return row_loss if loss is None else loss

    def backward(self, emulator, upstream, grad):
        arguments = (*self._input(), *self.saved, upstream, upstream.dim() > 0, grad)
        self.launches += emulator.launches("cross_entropy_backward", *arguments, *grad.stride())

    def in_float64(self, upstream):
        """The loss and its gradient from the definition, and the size of each row's terms."""
        leaf = self.logits.double().clone().requires_grad_()
        weights = leaf.new_ones(leaf.shape[-1]) if self.class_weight is None else self.class_weight
        weights = weights.double()
        if self.target.is_floating_point():
            tokens, wanted = leaf.new_ones(leaf.shape[:-1]), self.target.double()
            shares = 1
        else:
            tokens = (self.target != self.ignore_index).double()
            target = self.target.where(tokens != 0, 0)
            wanted = torch.zeros_like(leaf).scatter(-1, target[..., None], 1)
            shares = weights[target]
        tokens *= 1 if self.token_weight is None else self.token_weight

        logits, wanted = (values.where(tokens[..., None] != 0, 0) for values in (leaf, wanted))
        smoothed = ~(logits.isneginf() & self.skip_masked)
        uniform = self.smoothing * smoothed.double() / smoothed.sum(-1, keepdim=True)
        wanted = weights * ((1 - self.smoothing) * wanted + uniform)
        if self.softcap:
            logits = self.softcap * torch.tanh(logits / self.softcap)
        loss = -(wanted * logits.log_softmax(-1).where(wanted != 0, 0)).sum(-1)
        rows = loss + self.z_loss * logits.logsumexp(-1) ** 2
        loss = tokens * rows
        if self.reduction != "none":
            loss = loss.sum()
        if self.reduction == "mean":
            counted = (tokens * shares).sum()
            loss = loss / (counted if self.normalizer is None else self.normalizer)
        grad, row_factor = torch.autograd.grad(loss, (leaf, rows), upstream.double())
        # These terms are subtracted from the softmax's, and can cancel it in a whole row.
        subtracted = wanted if self.target.is_floating_point() else weights * uniform
        return loss.detach(), grad, grad.abs().amax(-1) + row_factor * subtracted.amax(-1)

    def check(self, emulator, grad=None):
        if grad is None:
            grad = torch.empty_like(self.logits)
        if grad is not self.logits:
            grad.fill_(math.nan)
        loss = self.forward(emulator)
        upstream = torch.rand_like(loss) + 0.5
        expected_loss, expected_grad, term_size = self.in_float64(upstream)
        self.backward(emulator, upstream, grad)

        arithmetic = 32 * torch.finfo(loss.dtype).eps
        torch.testing.assert_close(loss.double(), expected_loss, rtol=arithmetic, atol=0)
        assert_gradient(grad, expected_grad, term_size)
        return self


def random_loss(logits, **options):
    """Targets lie in the head, the tail and the body, and every fifth row is ignored."""
    target = torch.randint(logits.shape[-1], logits.shape[:-1])
    flat = target.view(-1)
    flat[1::5], flat[2::5], flat[3::5] = 0, logits.shape[-1] - 1, IGNORED
    return Loss(logits, target, **options)
