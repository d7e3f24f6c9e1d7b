"""torch's cross-entropy and ``pad_sequence``, replaced in its dispatcher, where all calls pass."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from pyutils._core import torch_compat
from pyutils.collate import pad_sequence
from pyutils.ops.autograd import differentiate
from pyutils.patching import _kernels
from pyutils.patching._replacement import Declined
from pyutils.patching._report import ACCELERATED, counts, notes

# Under `inference_mode` a call skips the autograd keys.
_KEYS = ("AutogradCPU", "AutogradCUDA", "CPU", "CUDA")
_REDUCTIONS = ("none", "mean", "sum")


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    _kernels.require_size(input)
    _refuse_recursion()
    options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    loss = _kernels.loss(input, target, weight, reduction=_REDUCTIONS[reduction], **options)
    is_large = input.shape[1] >= _kernels.LARGE_HEAD
    if is_large and loss.requires_grad and not target.is_floating_point():
        notes.add(
            "The loss has many classes. If the model's forward computes it from an nn.Linear,\n"
            "  add `pyutils.fuse_loss(model, head=that_layer)` to gain more."
        )
    return loss


def _pad_sequence(
    sequences: list[Tensor], batch_first: bool = False, value: float = 0.0, side: str = "right"
) -> Tensor:
    if len(sequences) < _kernels.MIN_TENSORS:
        raise Declined(_kernels.TOO_SMALL)
    _kernels.require_kernel("pad", sequences[0].device, *sequences)
    if len({sequence.dtype for sequence in sequences}) > 1:
        raise Declined("mixed dtypes, which torch casts to the first")
    if not all(map(Tensor.is_contiguous, sequences)):
        raise Declined(_kernels.STRIDED)
    _refuse_recursion()
    return _kernels.or_decline(pad_sequence, sequences, batch_first, value, side)


def _refuse_recursion() -> None:
    """Our fallbacks call torch, as when a backward pass is differentiated."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code in (differentiate.__code__, _kernels.or_decline.__code__):
            raise Declined("double backward, or another call that needs torch's own code")
        frame = frame.f_back


def _kernel(label: str, function: Callable[..., Tensor], original: Any) -> Callable[..., Tensor]:
    def kernel(keys: Any, *args: Any) -> Tensor:
        try:
            result = function(*args)
        except Declined as reason:
            counts[label, str(reason)] += 1
        else:
            counts[label, ACCELERATED] += 1
            return result
        return original.call_boxed(keys, *args)

    return torch_compat.hide_from_compiler(kernel)


def install(undo: ExitStack) -> None:
    if not torch_compat.IS_TESTED_VERSION:
        notes.add(f"torch was left alone: pyutils does not know its code in {torch.__version__}.")
        return
    library = torch.library.Library("aten", "IMPL")
    undo.callback(torch_compat.destroy_library, library)
    for op, label, function in [
        ("cross_entropy_loss", "torch cross_entropy", _cross_entropy),
        ("pad_sequence", "torch pad_sequence", _pad_sequence),
    ]:
        originals = {key: torch.library.get_kernel(f"aten::{op}", key) for key in _KEYS}
        for key, original in originals.items():
            library.impl(op, _kernel(label, function, original), key, with_keyset=True)
