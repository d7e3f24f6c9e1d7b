"""Calls the emulated token statistics, and holds them against float64."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tests.cuda.logits import (
    IGNORED,
    assert_gradient,
    describe,
    output,
)
from tests.loss.reference import reference_stats


@dataclass
class Stats:
    """One call, on (outer, inner, classes) logits with (outer, inner, K) targets."""

    logits: Tensor
    target: Tensor
    temperature: float = 1.0
    softcap: float = 0.0
    ignore_index: int = IGNORED

    def _input(self):
        targets = (self.target, self.target.shape[-1], self.ignore_index)
        return *describe(self.logits, self.softcap), *targets, 1 / self.temperature

    def forward(self, emulator):
        *rows, count = self.target.shape
        results = output(self.logits, *rows, count), output(self.logits, *rows)
        results += (torch.full(rows, -7),)
        self.saved = output(self.logits, 3 + count, *rows)
        self.launches = emulator.launches(
            "token_stats_forward", *self._input(), *results, self.saved
        )
        return results

    def backward(self, emulator, upstream, grad):
        arguments = (*self._input(), self.saved, *upstream, grad, *grad.stride())
        emulator.call("token_stats_backward", *arguments)

    def check(self, emulator, grad=None, uses=(True, True)):
        if grad is None:
            grad = torch.empty_like(self.logits)
        if grad is not self.logits:
            grad.fill_(math.nan)
        leaf = self.logits.double().clone().requires_grad_()
        counts = (self.target != self.ignore_index).any(-1, keepdim=True)
        options = {"temperature": self.temperature, "softcap": self.softcap}
        *exact, prediction = reference_stats(
            leaf.where(counts, 0), self.target, ignore_index=self.ignore_index, **options
        )
        *results, predicted = self.forward(emulator)
        assert torch.equal(predicted, prediction)
        roundings = 32 * torch.finfo(results[0].dtype).eps
        for result, value in zip(results, exact, strict=True):
            torch.testing.assert_close(result.double(), value, rtol=roundings, atol=roundings)

        upstream = [torch.randn_like(r) * used for r, used in zip(results, uses, strict=True)]
        (expected,) = torch.autograd.grad(exact, leaf, [part.double() for part in upstream])
        given = [part if used else None for part, used in zip(upstream, uses, strict=True)]
        self.backward(emulator, given, grad)
        # The gradient is a difference of the softmax's multiples, and of the targets' own terms.
        largest = (leaf.detach().where(counts, 0) / self.temperature).softmax(-1).amax(-1)
        terms = upstream[0].abs().sum(-1) + upstream[1].abs() * largest * (1 + exact[1].detach())
        assert_gradient(grad, expected, terms / self.temperature)
        return self


def random_stats(logits, count=1, **options):
    """Targets lie in the head, the tail and the body, and every fifth row is ignored."""
    target = torch.randint(logits.shape[-1], (*logits.shape[:-1], count))
    rows = target.view(-1, count)
    rows[1::5, 0], rows[2::5, 0], rows[3::5] = 0, logits.shape[-1] - 1, IGNORED
    rows[4::5, : count // 2] = IGNORED
    return Stats(logits, target, **options)
