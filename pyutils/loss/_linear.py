"""The losses fused with the linear layer before them."""

import torch
from torch import Tensor

from pyutils._core.checks import INT64_MAX, check_int
from pyutils.loss import _arguments as checks
from pyutils.ops import linear_cross_entropy as chunked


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
    weights = checks.balance_z_loss(weights, target, options)

    features = input.reshape(target.shape[0], input.shape[-1])
    loss = chunked.linear_cross_entropy(
        features, linear_weight, linear_bias, target, chunk_size, weights, options
    )
    return checks.cast_result(loss.view(rows) if reduction == "none" else loss, dtype, input)
