"""The losses as functions."""

import torch
from torch import Tensor

from pyutils._core.sharding import full_tensor, is_dtensor
from pyutils.loss import _arguments as checks
from pyutils.loss import _sharded
from pyutils.loss._arguments import TokenStats
from pyutils.ops import cross_entropy as kernels
from pyutils.ops import cross_entropy_fallback as fallback
from pyutils.ops import native
from pyutils.ops import token_stats as stats
from pyutils.ops.autograd import is_learned
from pyutils.ops.logits import Weights, accumulator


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
    """``torch.nn.functional.cross_entropy`` in one pass each way, with more options.

    Args:
        input: The logits.
        target: int64 or int32 class indices, or probabilities shaped like ``input``. Where the
            indices or the rows are flat, only their counts need to agree.
        weight, size_average, ignore_index, reduce, reduction, label_smoothing: As in torch.
        class_dim: The dimension of ``input`` that holds the classes.
        token_weight: Scales each row's loss and its share of the mean. A row at 0 is skipped.
        normalizer: Replaces the mean's denominator. If it is 0 and no row counts, the loss is 0.
        z_loss: Adds this times each counted row's squared log-sum-exp, with no class weight.
        softcap: First replaces the logits with ``softcap * tanh(logits / softcap)``.
        skip_masked: Spreads the smoothing only over classes whose logit is not ``-inf``.
        dtype: Of the result. By default it is torch's: the input's, or float32 under autocast.
        inplace_backward: Lets backward write the gradient over the logits.

    Returns:
        The loss, or with ``reduction="none"`` that of each row.

    Example:
        >>> pyutils.cross_entropy(torch.tensor([[1.0, 2, 3]]), torch.tensor([2]), z_loss=0.01)
        tensor(0.5237)
    """
    if size_average is not None or reduce is not None:
        # torch reads its deprecated arguments, and warns of them.
        reduction = torch.nn.CrossEntropyLoss(size_average=size_average, reduce=reduce).reduction
    options = checks.check_options(
        ignore_index, reduction, label_smoothing, z_loss, softcap, dtype, skip_masked
    )
    if not isinstance(input, Tensor):
        checks.check_floating("input", input)
    divisor = normalizer if isinstance(normalizer, Tensor) else None
    tensors = (input, target, weight, token_weight, divisor)
    path = native.choose_path(input.device, *tensors, op="cross_entropy")
    # Checking the tensors in Python takes longer than all the rest of a small call. The binding
    # checks them too, so it gets the first try at a call that needs nothing converted.
    loss = None
    if (
        path == native.DIRECT
        and (class_dim == -1 or class_dim == input.dim() - 1)
        and normalizer is None
        and (weight is None or not options.z_loss)
    ):
        weights = Weights(weight, token_weight, None)
        loss = kernels.try_direct(input, target, weights, options, inplace_backward)
    if loss is None:
        logits, labels, weights = _prepare(
            input, target, weight, token_weight, normalizer, class_dim, options
        )
    if not target.is_floating_point():
        dtype = checks.result_dtype(dtype, input)
    elif options.ignore_index < 0:
        dtype = checks.result_dtype(dtype, input, target, weight)
    else:
        raise RuntimeError(
            "ignore_index is not supported for floating point target. To leave rows out, give "
            "them a token_weight of 0"
        )
    if loss is None:
        if is_dtensor(logits):
            loss = _sharded.cross_entropy(logits, labels, weights, options)
        elif path == native.FALLBACK or is_learned(weights.classes, labels):
            loss = fallback.loss(logits, labels, weights, options, narrow=dtype == logits.dtype)
        else:
            loss = kernels.cross_entropy(logits, labels, weights, options, path, inplace_backward)
    return loss if loss.dtype == dtype else loss.to(dtype)


def _prepare(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    token_weight: Tensor | None,
    normalizer: float | Tensor | None,
    class_dim: int,
    options: fallback.Options,
) -> tuple[Tensor, Tensor, Weights]:
    """The logits with their classes last, and the target and weights that go with them."""
    checks.check_floating("input", input)
    checks.check_on_device("target", target, input)
    if is_dtensor(input):
        weight, token_weight, normalizer = map(full_tensor, (weight, token_weight, normalizer))
        target = target if target.is_floating_point() else full_tensor(target)
    class_dim = checks.check_class_dim(class_dim, input)
    is_last = class_dim == input.dim() - 1
    logits = input if is_last else input.movedim(class_dim, -1)
    rows, classes, reduction = logits.shape[:-1], logits.shape[-1], options.reduction
    weights = checks.check_weights(
        weight, token_weight, normalizer, input, rows, classes, reduction
    )
    if not (target.is_floating_point() and target.shape == input.shape):
        target = checks.check_indices(target, rows)
        return logits, target, checks.balance_z_loss(weights, target, options)
    if target.dtype != input.dtype:  # The kernels also read the dtype of their sums.
        target = target.to(accumulator(input.dtype))
    return logits, target if is_last else target.movedim(class_dim, -1), weights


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
        input: The logits, which may hold ``-inf``.
        target: One id for each row, or K of them in a last dimension.
        temperature: Divides the logits, after any softcap.
        softcap: Replaces the logits with ``softcap * tanh(logits / softcap)``.
        ignore_index: Such a target has a ``log_prob`` of 0. A row with no other target has an
            ``entropy`` of 0 and a ``prediction`` of -1.

    Returns:
        The named tuple ``(log_prob, entropy, prediction)``. The first is shaped like ``target``.

    Example:
        >>> pyutils.token_stats(torch.tensor([2.0, 1, 0, -1]), torch.tensor(1))
        TokenStats(log_prob=tensor(-1.4402), entropy=tensor(0.9475), prediction=tensor(0))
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
