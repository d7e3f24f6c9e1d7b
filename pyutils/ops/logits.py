"""What the ops over rows of logits share. Classes are last."""

import torch
from torch import Tensor

from pyutils.ops import native


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def apply_softcap(logits: Tensor, softcap: float) -> Tensor:
    """The logits in the accumulator dtype, capped unless ``softcap`` is 0."""
    logits = logits.to(accumulator(logits.dtype))
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def check_targets(target: Tensor, classes: int, ignore_index: int) -> None:
    """Raise as the CPU kernels do. On another device this would make the host wait."""
    wrong = ((target < 0) | (target >= classes)) & (target != ignore_index)
    if wrong.any():
        position = int(wrong.flatten().nonzero()[0])
        raise IndexError(
            f"target {int(target.flatten()[position])} at position {position} is out of bounds "
            f"for {classes} classes (ignore_index is {ignore_index})"
        )


def has_op(logits: Tensor) -> bool:
    """Whether to call an op, not its plain twin. Meta tensors stand for a device with kernels."""
    return logits.is_meta or native.choose_path(logits.device) != native.FALLBACK


def as_rows(logits: Tensor) -> Tensor:
    """The logits with two or three dimensions, as the ops take them.

    It is a view if the rows have at most one break in their spacing, as slices and images do.
    """
    if logits.dim() <= 3:
        return logits.unsqueeze(0) if logits.dim() == 1 else logits
    split, inner_reach = 1, None
    for dim in range(logits.dim() - 2, -1, -1):
        if logits.shape[dim] == 1:
            continue
        if inner_reach is not None and logits.stride(dim) != inner_reach:
            split = dim + 1
            break
        inner_reach = logits.stride(dim) * logits.shape[dim]
    return logits.flatten(split, -2).flatten(0, split - 1)
