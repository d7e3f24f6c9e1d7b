"""The losses as functions."""

import torch
from torch import Tensor

from pyutils.loss import _arguments as checks
from pyutils.ops import cross_entropy as fused
from pyutils.ops import cross_entropy_plain as plain


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    class_dim: int = 1,
    token_weight: Tensor | None = None,
    normalizer: float | Tensor | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    dtype: torch.dtype | None = None,
    inplace_backward: bool = False,
) -> Tensor:
    """``torch.nn.functional.cross_entropy`` in one pass each way, with these additions.

    Args:
        class_dim: The dimension of ``input`` that holds the classes.
        token_weight: Scales each row's loss and its share of the mean's denominator.
        normalizer: Replaces the mean's denominator.
        z_loss: Adds this times the square of each counted row's log-sum-exp.
        softcap: Replaces the logits with ``softcap * tanh(logits / softcap)``.
        dtype: Of the result. By default the input's, or float32 under autocast.
        inplace_backward: Lets backward write the gradient over the logits.
    """
    options = checks.check_options(ignore_index, reduction, label_smoothing, z_loss, softcap, dtype)
    checks.check_floating("input", input)
    checks.check_on_device("target", target, input)
    class_dim = checks.check_class_dim(class_dim, input)
    is_last = class_dim == input.dim() - 1
    logits = input if is_last else input.movedim(class_dim, -1)
    rows, classes = logits.shape[:-1], logits.shape[-1]
    weights = checks.check_weights(weight, token_weight, normalizer, input, rows, classes, options)

    if target.is_floating_point() and target.shape == input.shape:
        probabilities = target.movedim(class_dim, -1)
        loss = plain.with_probabilities(logits, probabilities, weights, options)
    else:
        loss = fused.cross_entropy(
            logits, checks.check_indices(target, rows), weights, options, inplace_backward
        )
    return checks.cast_result(loss, dtype, input)
