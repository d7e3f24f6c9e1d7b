"""The losses as functions."""

import torch
from torch import Tensor

from pyutils._core.checks import INT64_MAX, check_int
from pyutils.loss import _arguments as checks
from pyutils.ops import cross_entropy as fused
from pyutils.ops import cross_entropy_plain as plain
from pyutils.ops import linear_cross_entropy as chunked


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


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    chunk_size: int | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    token_weight: Tensor | None = None,
    normalizer: float | Tensor | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The ``cross_entropy`` of ``F.linear(input, linear_weight, linear_bias)``, classes last.

    It holds the logits of only ``chunk_size`` tokens at a time. ``target`` holds class indices.
    """
    options = checks.check_options(ignore_index, reduction, label_smoothing, z_loss, softcap, dtype)
    chunk_size = 0 if chunk_size is None else check_int("chunk_size", chunk_size, 1, INT64_MAX)
    input, linear_weight, linear_bias = checks.check_layer(input, linear_weight, linear_bias)
    checks.check_on_device("target", target, input)
    rows, classes = input.shape[:-1], linear_weight.shape[0]
    target = checks.check_indices(target, rows).flatten()
    weights = checks.check_weights(weight, token_weight, normalizer, input, rows, classes, options)
    if weights.tokens is not None:
        weights = weights._replace(tokens=weights.tokens.flatten())

    features = input.reshape(target.shape[0], input.shape[-1])
    loss = chunked.linear_cross_entropy(
        features, linear_weight, linear_bias, target, chunk_size, weights, options
    )
    return checks.cast_result(loss.view(rows) if reduction == "none" else loss, dtype, input)
