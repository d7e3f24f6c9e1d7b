"""The losses as functions."""

import torch
from torch import Tensor

from pyutils._core.sharding import is_dtensor
from pyutils.loss import _arguments as checks
from pyutils.loss import _sharded
from pyutils.loss._arguments import TokenStats
from pyutils.loss._shards import full_tensor
from pyutils.ops import cross_entropy as fused
from pyutils.ops import token_stats as stats
from pyutils.ops.cross_entropy_plain import Options, Weights


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    class_dim: int = 1,
    token_weight: Tensor | None = None,
    normalizer: float | Tensor | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    skip_masked: bool = False,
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
        skip_masked: Spreads the smoothing only over classes whose logit is not ``-inf``.
        dtype: Of the result. By default the input's, or float32 under autocast.
        inplace_backward: Lets backward write the gradient over the logits.
    """
    if size_average is not None or reduce is not None:
        # torch reads its deprecated arguments, and warns of them.
        reduction = torch.nn.CrossEntropyLoss(size_average=size_average, reduce=reduce).reduction
    options = checks.check_options(
        ignore_index, reduction, label_smoothing, z_loss, softcap, dtype, skip_masked
    )
    loss = None
    # Checking the tensors in Python takes longer than all the rest of a small call. The binding
    # checks them too, so it gets the first try at a call that needs nothing converted.
    if (
        type(input) is Tensor
        and (class_dim == -1 or class_dim == input.dim() - 1)
        and normalizer is None
        and (weight is None or not options.z_loss)
    ):
        weights = Weights(weight, token_weight, None)
        loss = fused.try_direct(input, target, weights, options, inplace_backward)
    if loss is None:
        loss = _checked_cross_entropy(
            input, target, weight, token_weight, normalizer, class_dim, options, inplace_backward
        )
    if options.ignore_index >= 0 and target.is_floating_point():
        checks.warn_if_ignoring_a_class(options.ignore_index, input, class_dim)
    return checks.cast_result(loss, dtype, input)


def _checked_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    token_weight: Tensor | None,
    normalizer: float | Tensor | None,
    class_dim: int,
    options: Options,
    inplace: bool,
) -> Tensor:
    checks.check_floating("input", input)
    checks.check_on_device("target", target, input)
    if distributed := is_dtensor(input):
        weight, token_weight, normalizer = (
            full_tensor(weight),
            full_tensor(token_weight),
            full_tensor(normalizer),
        )
        target = target if target.is_floating_point() else full_tensor(target)
    class_dim = checks.check_class_dim(class_dim, input)
    is_last = class_dim == input.dim() - 1
    logits = input if is_last else input.movedim(class_dim, -1)
    rows, classes = logits.shape[:-1], logits.shape[-1]
    weights = checks.check_weights(weight, token_weight, normalizer, input, rows, classes, options)
    if target.is_floating_point() and target.shape == input.shape:
        target = checks.as_probabilities(
            target if is_last else target.movedim(class_dim, -1), input
        )
    else:
        target = checks.check_indices(target, rows)
        weights = checks.balance_z_loss(weights, target, options)
    if distributed:
        return _sharded.cross_entropy(logits, target, weights, options)
    return fused.cross_entropy(logits, target, weights, options, inplace)


def token_stats(
    input: Tensor,
    target: Tensor,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> TokenStats:
    """Log-probabilities, entropy and prediction from one pass over logits whose classes are last.

    Args:
        target: One id for each row, or K of them in a last dimension.
        temperature: Divides the logits, after any softcap.
        softcap: Replaces the logits with ``softcap * tanh(logits / softcap)``.
        ignore_index: Such a target has a ``log_prob`` of 0. A row with no other target has an
            ``entropy`` of 0 and a ``prediction`` of -1.
    """
    options = checks.check_stats_options(ignore_index, temperature, softcap)
    checks.check_floating("input", input)
    checks.check_classes(input.shape[-1])
    checks.check_on_device("target", target, input)
    if is_dtensor(input):
        ids = checks.check_stats_target(full_tensor(target), input.shape[:-1])
        return TokenStats(*_sharded.token_stats(input, ids, target.shape, options))
    ids = checks.check_stats_target(target, input.shape[:-1])
    log_prob, entropy, prediction = stats.token_stats(input, ids, options)
    return TokenStats(log_prob.view(target.shape), entropy, prediction)
