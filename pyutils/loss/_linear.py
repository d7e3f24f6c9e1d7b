"""The losses fused with the linear layer before them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pyutils._core.checks import INT64_MAX, check_choice, check_int
from pyutils._core.sharding import full_tensor, is_dtensor
from pyutils.loss import _arguments as checks
from pyutils.loss import _distillation, _sharded
from pyutils.loss._arguments import TokenStats
from pyutils.loss._shards import replicated_like
from pyutils.ops import linear_losses
from pyutils.ops.autograd import has_derivative
from pyutils.ops.cross_entropy_fallback import counted_rows, mean_shares
from pyutils.ops.linear import Tokens
from pyutils.ops.linear_chunks import ChunkPlan, Layer
from pyutils.ops.logits import NONE, accumulator, check_targets, weighted


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    chunk_size: int | None = None,
    drop_ignored: bool | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    token_weight: Tensor | None = None,
    normalizer: float | Tensor | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    skip_masked: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The ``cross_entropy`` of ``F.linear(input, linear_weight, linear_bias)``, classes last.

    Args:
        input: The hidden states, with their width last.
        linear_weight: The head's weight, of shape ``(classes, width)``.
        target: One class index for each token.
        linear_bias: The head's bias.
        chunk_size: The most tokens whose logits are held at a time.
        drop_ignored: Whether to leave ignored tokens out of the matmuls, for which the host waits
            for the device once. By default, only on the CPU.
        weight, ignore_index, reduction, label_smoothing: As in ``cross_entropy``.
        token_weight, normalizer, z_loss, softcap, skip_masked, dtype: Likewise.

    Returns:
        The loss, or with ``reduction="none"`` that of each token.

    Example:
        >>> pyutils.linear_cross_entropy(torch.ones(8, 4), torch.ones(10, 4), torch.arange(8))
        tensor(2.3026)
    """
    options = checks.check_options(
        ignore_index, reduction, label_smoothing, z_loss, softcap, dtype, skip_masked
    )
    layer = _check_layer(input, linear_weight, linear_bias)
    plan = _check_plan(chunk_size, drop_ignored, input)
    if has_dtensors := _has_dtensors(layer):
        given = (target, weight, token_weight, normalizer)
        target, weight, token_weight, normalizer = map(full_tensor, given)
    input = layer.input
    checks.check_on_device("target", target, input)
    rows, classes = input.shape[:-1], linear_weight.shape[0]
    target = checks.check_indices(target, rows)
    how, dtype = options.reduction, checks.result_dtype(dtype, input)
    weights = checks.check_weights(weight, token_weight, normalizer, input, rows, classes, how)
    weights = checks.balance_z_loss(weights, target, options)
    counted = counted_rows(target, weights, options)
    if has_dtensors:
        logits = _sharded_logits(layer, counted)
        return _sharded.cross_entropy(logits, target, weights, options).to(dtype)

    check_targets(target, classes, options.ignore_index)  # A chunk would give its own positions.
    shares = mean_shares(target, weights, options, input.dtype)
    if weights.tokens is not None:
        target = torch.where(counted, target, options.ignore_index)
    unreduced = (weights.classes, *options._replace(reduction=NONE))
    tokens = Tokens(target, counted)
    loss = linear_losses.linear_cross_entropy.loss(
        [layer], tokens, plan, unreduced, shares, weights, how
    )
    return loss.to(dtype)


def linear_token_stats(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    chunk_size: int | None = None,
    drop_ignored: bool | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> TokenStats:
    """The ``token_stats`` of ``F.linear(input, linear_weight, linear_bias)``.

    Args:
        input, linear_weight, linear_bias, chunk_size, drop_ignored: As in ``linear_cross_entropy``.
        target, temperature, softcap, ignore_index: As in ``token_stats``.

    Returns:
        The named tuple ``(log_prob, entropy, prediction)``.

    Example:
        >>> pyutils.linear_token_stats(torch.ones(4), torch.ones(10, 4), torch.tensor(3)).entropy
        tensor(2.3026)
    """
    options = checks.check_stats_options(ignore_index, temperature, softcap)
    layer = _check_layer(input, linear_weight, linear_bias)
    plan = _check_plan(chunk_size, drop_ignored, input)
    if has_dtensors := _has_dtensors(layer):
        target = full_tensor(target)
    checks.check_on_device("target", target, input)
    ids = checks.check_stats_target(target, input.shape[:-1])
    counted = (ids != options.ignore_index).any(-1)
    if has_dtensors:
        logits = _sharded_logits(layer, counted)
        return TokenStats(*_sharded.token_stats(logits, ids, target.shape, options))

    check_targets(ids, linear_weight.shape[0], options.ignore_index)
    log_prob, entropy, prediction = linear_losses.linear_token_stats.per_token(
        [layer], Tokens(ids, counted), plan, options
    )
    return TokenStats(log_prob.view(target.shape), entropy, torch.where(counted, prediction, -1))


def linear_distillation_loss(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    chunk_size: int | None = None,
    drop_ignored: bool | None = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    teacher_temperature: float | None = None,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    token_weight: Tensor | None = None,
    normalizer: float | Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The ``distillation_loss`` of a student's and a teacher's linear heads.

    Args:
        teacher_input: Has the tokens of ``input``, in any width and dtype. It gets no gradient.
        teacher_weight: Has the classes of ``linear_weight``. It gets no gradient.
        teacher_bias: The bias of the teacher's head.
        input, linear_weight, linear_bias, chunk_size, drop_ignored: As in ``linear_cross_entropy``.
        beta, temperature, teacher_temperature, softcap: As in ``distillation_loss``.
        teacher_softcap, token_weight, normalizer, reduction: Likewise.

    Returns:
        The loss in float32, or in float64 if the student is.

    Example:
        >>> student, teacher = torch.tensor([2.0, 1, 0, -1]), torch.tensor([0.0, 2, 0, 1])
        >>> pyutils.linear_distillation_loss(student, torch.eye(4), teacher, torch.eye(4))
        tensor(0.8405)
    """
    options = _distillation.check_options(
        beta, temperature, teacher_temperature, softcap, teacher_softcap
    )
    layer = _check_layer(input, linear_weight, linear_bias)
    teacher = _check_layer(teacher_input, teacher_weight, teacher_bias, "teacher_input", "teacher")
    plan, how = _check_plan(chunk_size, drop_ignored, input), checks.check_reduction(reduction)
    if any(map(is_dtensor, (*layer, *teacher))):
        raise TypeError(
            "the heads cannot be DTensors. Under FSDP2, call this inside the forward of the "
            "module that owns linear_weight, and pass teacher_weight.full_tensor()"
        )
    checks.check_on_device("teacher_input", teacher_input, input)
    rows, classes = input.shape[:-1], linear_weight.shape[0]
    if teacher_input.shape[:-1] != rows:
        shapes = f"{tuple(teacher_input.shape)}, and input {tuple(input.shape)}"
        raise ValueError(f"only their widths may differ, but teacher_input has shape {shapes}")
    if teacher_weight.shape[0] != classes:
        fewer = min(classes, teacher_weight.shape[0])
        raise ValueError(
            f"linear_weight has {classes} classes, and teacher_weight {teacher_weight.shape[0]}. "
            f"If the rest is padding, pass linear_weight[:{fewer}] and teacher_weight[:{fewer}], "
            "and slice any biases too: none is copied."
        )
    weights = checks.check_weights(None, token_weight, normalizer, input, rows, classes, how)
    shares = input.new_ones(rows, dtype=accumulator(layer.input.dtype))
    is_fixed = weights.tokens is not None and not has_derivative(weights.tokens)
    counted = weighted(shares, weights.tokens if is_fixed else None) != 0
    teacher = Layer._make(None if tensor is None else tensor.detach() for tensor in teacher)
    tokens = Tokens(counted * shares, counted)
    return linear_losses.linear_distillation.loss(
        [layer, teacher], tokens, plan, options, shares, weights, how
    )


def _check_layer(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    input_name: str = "input",
    prefix: str = "linear",
) -> Layer:
    """Return the layer's tensors as ``F.linear`` would use them, after any autocast."""
    checks.check_floating(input_name, input)
    autocast = checks.autocast_dtype(input)

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(autocast) if autocast and tensor.dtype != torch.float64 else tensor

    def prepare(name: str, tensor: Tensor) -> Tensor:
        checks.check_floating(name, tensor)
        checks.check_on_device(name, tensor, input)
        tensor = cast(tensor)
        if tensor.dtype != input.dtype:
            raise TypeError(f"{name} is {tensor.dtype}, but {input_name} is {input.dtype}")
        return tensor

    input = cast(input)
    weight = prepare(f"{prefix}_weight", weight)
    if weight.shape[1:] != input.shape[-1:]:
        shapes = f"(classes, {input.shape[-1]}), got {tuple(weight.shape)}"
        raise ValueError(f"{prefix}_weight must have shape {shapes}")
    checks.check_classes(weight.shape[0])
    if bias is not None:
        bias = prepare(f"{prefix}_bias", bias)
        if bias.shape != weight.shape[:1]:
            shapes = f"({weight.shape[0]},), got {tuple(bias.shape)}"
            raise ValueError(f"{prefix}_bias must have shape {shapes}")
    return Layer(input, weight, bias)


def _check_plan(chunk_size: int | None, drop_ignored: bool | None, input: Tensor) -> ChunkPlan:
    check_choice("drop_ignored", drop_ignored, (None, False, True))
    return ChunkPlan(
        0 if chunk_size is None else check_int("chunk_size", chunk_size, 1, INT64_MAX),
        input.is_cpu if drop_ignored is None else bool(drop_ignored),
    )


def _has_dtensors(layer: Layer) -> bool:
    sharded = [is_dtensor(tensor) for tensor in layer if tensor is not None]
    if any(sharded) and not all(sharded):
        # A plain input is the same on every rank under tensor parallelism, but not under FSDP2.
        raise TypeError(
            "input, linear_weight and linear_bias must all be DTensors, or none of them. Under "
            "FSDP2, call this inside the forward of the module that owns the weight, where it is "
            "gathered. Under tensor parallelism, wrap the input with DTensor.from_local"
        )
    return any(sharded)


def _sharded_logits(layer: Layer, counted: Tensor) -> Tensor:
    mask = replicated_like(counted.unsqueeze(-1), layer.input)
    return F.linear(torch.where(mask, layer.input, 0), layer.weight, layer.bias)
