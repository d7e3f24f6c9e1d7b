"""What the losses' benchmarks share, on the CPU and on a GPU."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import Job

SMOOTHING = 0.1
_SUFFIXES = {torch.float32: "", torch.bfloat16: " in bf16", torch.float16: " in fp16"}


def sized(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> str:
    return " x ".join(map(str, shape)) + _SUFFIXES[dtype]


def torch_loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits, target, label_smoothing=SMOOTHING)


def checked_step(
    loss_of: Callable[..., Tensor], leaves: list[Tensor], target: Any, expected: list[Tensor]
) -> Job:
    """A forward and backward pass, whose loss and gradients are first held against ``expected``."""

    def step() -> list[Tensor]:
        loss = loss_of(*leaves, target)
        loss.backward()
        results = [loss, *(leaf.grad for leaf in leaves)]
        for leaf in leaves:
            leaf.grad = None
        return results

    tolerance = max(1e-4, 4 * torch.finfo(leaves[0].dtype).eps)
    for result, exact in zip(step(), expected, strict=True):
        assert (result.detach().float() - exact).norm() <= tolerance * exact.norm()
    return step


def in_float32(loss_of: Callable[..., Tensor], leaves: list[Tensor], target: Any) -> list[Tensor]:
    wide = [leaf.detach().float().requires_grad_() for leaf in leaves]
    loss = loss_of(*wide, target)
    return [loss.detach(), *torch.autograd.grad(loss, wide)]


def random_head(shape: Sequence[int], dtype: torch.dtype, device: str) -> list[Tensor]:
    """An input and a weight for ``(tokens, width, classes)``, whose logits have a variance of 1."""
    tokens, width, classes = shape
    hidden, weight = (torch.randn(n, width, dtype=dtype, device=device) for n in (tokens, classes))
    return [hidden, weight.div_(width**0.5)]


def matmuls(hidden: Tensor, weight: Tensor, *teacher: Tensor) -> Job:
    """Only the products that a head and its gradients need, into memory that exists already."""
    logits = hidden.new_zeros(len(hidden), len(weight))
    grad_hidden = torch.zeros_like(hidden)
    grad_weight = torch.zeros_like(weight) if weight.requires_grad else None

    @torch.no_grad()
    def run() -> None:
        if teacher:
            torch.mm(teacher[0], teacher[1].T, out=logits)
        torch.mm(hidden, weight.T, out=logits)
        torch.mm(logits, weight, out=grad_hidden)
        if grad_weight is not None:
            torch.mm(logits.T, hidden, out=grad_weight)

    return run
