"""torch's cross-entropy and ``pad_sequence``, replaced in its dispatcher, where all calls pass."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from pyutils._core import torch_compat
from pyutils.collate import pad_sequence
from pyutils.patching import _kernels
from pyutils.patching._replacement import Declined
from pyutils.patching._report import ACCELERATED, TOO_SMALL, counts, notes

# Under `inference_mode` a call skips the autograd keys.
_KEYS = ("AutogradCPU", "AutogradCUDA", "CPU", "CUDA")
_OPTIONS = ("weight", "reduction", "ignore_index", "label_smoothing")
_HINT = """The loss has many classes. If the model's forward computes it from an nn.Linear,
  add `pyutils.fuse_loss(model, head=that_layer)` to gain more."""


def _cross_entropy(logits: Tensor, target: Tensor, *rest: Any) -> Tensor:
    options = dict(zip(_OPTIONS, rest, strict=False))  # The dispatcher leaves out defaults.
    options["reduction"] = ("none", "mean", "sum")[options.get("reduction", 1)]
    loss = _kernels.loss(logits, target, **options)
    if (
        logits.shape[1] >= _kernels.LARGE_HEAD
        and loss.requires_grad
        and target.dim() < logits.dim()
    ):
        notes.add(_HINT)
    return loss


def _pad_sequence(sequences: list[Tensor], *options: Any) -> Tensor:
    _kernels.require_kernel("pad", sequences[0].device, *sequences)
    if len({sequence.dtype for sequence in sequences}) > 1:
        raise Declined("mixed dtypes, which torch casts to the first")
    if not all(map(Tensor.is_contiguous, sequences)):
        raise Declined(_kernels.STRIDED)
    return _kernels.or_decline(pad_sequence, sequences, *options)


def _kernel(label: str, original: Any, function: Any, is_small: Any) -> Callable[..., Tensor]:
    def kernel(keys: Any, *args: Any) -> Tensor:
        outcome = TOO_SMALL  # the usual reason, so it costs no exception
        if not is_small(args[0]):
            try:
                result, outcome = function(*args), ACCELERATED
            except Declined as reason:
                outcome = str(reason)
        counts[label, outcome] += 1
        return result if outcome == ACCELERATED else original(keys, *args)

    return torch_compat.hide_from_compiler(kernel)


def install(undo: ExitStack) -> None:
    if not torch_compat.IS_TESTED_VERSION:
        notes.add(f"torch was left alone: pyutils does not know its code in {torch.__version__}.")
        return
    library = torch.library.Library("aten", "IMPL")
    undo.callback(torch_compat.destroy_library, library)
    for op, label, *functions in [
        ("cross_entropy_loss", "torch cross_entropy", _cross_entropy, _kernels.is_small),
        ("pad_sequence", "torch pad_sequence", _pad_sequence, _kernels.is_few),
    ]:
        originals = {key: torch.library.get_kernel(f"aten::{op}", key).call_boxed for key in _KEYS}
        for key, original in originals.items():
            library.impl(op, _kernel(label, original, *functions), key, with_keyset=True)
