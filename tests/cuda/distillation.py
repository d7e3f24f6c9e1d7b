"""Calls the emulated distillation, and holds it against its definition in float64."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyutils.ops.distillation import SAVED_FIELDS
from support.distillation import textbook_losses
from tests.cuda.logits import assert_gradient, describe, output


@dataclass
class Distillation:
    """One call, on (outer, inner, classes) logits."""

    logits: Tensor
    teacher: Tensor
    beta: float = 0.5
    temperature: float = 1.0
    teacher_temperature: float = 1.0
    softcap: float = 0.0
    teacher_softcap: float = 0.0
    weight: Tensor | None = None

    def _input(self):
        sides = *describe(self.logits, self.softcap), *describe(self.teacher, self.teacher_softcap)
        return *sides, float(self.beta), 1 / self.temperature, 1 / self.teacher_temperature

    def forward(self, emulator):
        rows = self.logits.shape[:-1]
        losses, self.saved = output(self.logits, *rows), output(self.logits, *rows, SAVED_FIELDS)
        arguments = (*self._input(), self.weight, losses, self.saved)
        self.launches = emulator.launches("distillation", True, *arguments)
        return losses

    def backward(self, emulator, upstream, grad):
        arguments = (*self._input(), self.saved, upstream, grad, *grad.stride())
        emulator.call("distillation", False, *arguments)

    def in_float64(self, upstream):
        """A logit of -inf is taken as one that is merely too low to matter."""
        leaf = self.logits.double().clone().requires_grad_()
        counts = torch.tensor(True) if self.weight is None else self.weight[..., None] != 0
        sides = (x.where(counts, 0).clamp(min=-1e5) for x in (leaf, self.teacher.double()))
        temperatures = self.temperature, self.teacher_temperature
        losses = textbook_losses(
            *sides, self.beta, *temperatures, self.softcap, self.teacher_softcap
        )
        (grad,) = torch.autograd.grad(losses, leaf, upstream.double())
        return losses.detach(), grad

    def check(self, emulator, grad=None):
        if grad is None:
            grad = torch.empty_like(self.logits)
        if grad is not self.logits:
            grad.fill_(math.nan)
        losses = self.forward(emulator)
        upstream = torch.rand_like(losses) + 0.5
        expected_losses, expected_grad = self.in_float64(upstream)
        self.backward(emulator, upstream, grad)

        roundings = 32 * torch.finfo(losses.dtype).eps
        torch.testing.assert_close(losses.double(), expected_losses, rtol=roundings, atol=roundings)
        # The gradient is a difference of probabilities, times a logarithm of the loss's size.
        assert_gradient(grad, expected_grad, upstream * (1 + expected_losses) / self.temperature)
        return self
