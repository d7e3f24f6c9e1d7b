"""The losses fused with the linear layer before them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pyutils._core.checks import INT64_MAX, check_choice, check_int
from pyutils._core.sharding import is_dtensor
from pyutils.loss import _arguments as checks
from pyutils.loss import _sharded
from pyutils.loss._arguments import TokenStats
from pyutils.loss._shards import full_tensor, replicated_like
from pyutils.ops import linear_cross_entropy as chunked_loss
from pyutils.ops import linear_token_stats as chunked_stats
from pyutils.ops.cross_entropy_plain import counted_rows
from pyutils.ops.linear_chunks import Layer, Plan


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

    ``target`` holds class indices. The other options are those of ``cross_entropy``.

    Args:
        chunk_size: The most tokens whose logits are held at a time.
        drop_ignored: Whether to leave ignored tokens out of the matmuls, for which the host waits
            for the device once. By default, only on the CPU.
    """
    options = checks.check_options(
        ignore_index, reduction, label_smoothing, z_loss, softcap, dtype, skip_masked
    )
    layer = _check_layer(input, linear_weight, linear_bias)
    plan = _check_plan(chunk_size, drop_ignored, input)
    if has_dtensors := _has_dtensors(layer):
        target, weight, token_weight = (
            full_tensor(target),
            full_tensor(weight),
            full_tensor(token_weight),
        )
        normalizer = full_tensor(normalizer)
    input = layer.input
    checks.check_on_device("target", target, input)
    rows, classes = input.shape[:-1], linear_weight.shape[0]
    target = checks.check_indices(target, rows)
    weights = checks.check_weights(weight, token_weight, normalizer, input, rows, classes, options)
    weights = checks.balance_z_loss(weights, target, options)

    if has_dtensors:
        logits = _sharded_logits(layer, counted_rows(target, weights, options))
        loss = _sharded.cross_entropy(logits, target, weights, options)
        return checks.cast_result(loss, dtype, input)
    if weights.tokens is not None:
        weights = weights._replace(tokens=weights.tokens.flatten())
    target = target.flatten()
    loss = chunked_loss.linear_cross_entropy(
        _with_flat_tokens(layer, target), target, weights, options, plan
    )
    return checks.cast_result(loss.view(rows) if reduction == "none" else loss, dtype, input)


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

    ``chunk_size`` and ``drop_ignored`` are as in ``linear_cross_entropy``.
    """
    options = checks.check_stats_options(ignore_index, temperature, softcap)
    layer = _check_layer(input, linear_weight, linear_bias)
    plan = _check_plan(chunk_size, drop_ignored, input)
    if has_dtensors := _has_dtensors(layer):
        target = full_tensor(target)
    checks.check_on_device("target", target, input)
    rows = input.shape[:-1]
    ids = checks.check_stats_target(target, rows)

    if has_dtensors:
        logits = _sharded_logits(layer, chunked_stats.counted_rows(ids, options))
        return TokenStats(*_sharded.token_stats(logits, ids, target.shape, options))
    ids = ids.flatten(0, -2) if rows else ids.unsqueeze(0)
    log_prob, entropy, prediction = chunked_stats.linear_token_stats(
        _with_flat_tokens(layer, ids), ids, options, plan
    )
    return TokenStats(log_prob.view(target.shape), entropy.view(rows), prediction.view(rows))


def _check_layer(input: Tensor, weight: Tensor, bias: Tensor | None) -> Layer:
    """Return the layer's tensors as ``F.linear`` would use them, after any autocast."""
    checks.check_floating("input", input)
    autocast = checks.autocast_dtype(input)

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(autocast) if autocast and tensor.dtype != torch.float64 else tensor

    def prepare(name: str, tensor: Tensor) -> Tensor:
        checks.check_floating(name, tensor)
        checks.check_on_device(name, tensor, input)
        tensor = cast(tensor)
        if tensor.dtype != input.dtype:
            raise TypeError(f"{name} is {tensor.dtype}, but the input is {input.dtype}")
        return tensor

    input = cast(input)
    weight = prepare("linear_weight", weight)
    if weight.shape[1:] != input.shape[-1:]:
        shapes = f"(classes, {input.shape[-1]}), got {tuple(weight.shape)}"
        raise ValueError(f"linear_weight must have shape {shapes}")
    checks.check_classes(weight.shape[0])
    if bias is not None:
        bias = prepare("linear_bias", bias)
        if bias.shape != weight.shape[:1]:
            shapes = f"({weight.shape[0]},), got {tuple(bias.shape)}"
            raise ValueError(f"linear_bias must have shape {shapes}")
    return Layer(input, weight, bias)


def _check_plan(chunk_size: int | None, drop_ignored: bool | None, input: Tensor) -> Plan:
    check_choice("drop_ignored", drop_ignored, (None, False, True))
    return Plan(
        0 if chunk_size is None else check_int("chunk_size", chunk_size, 1, INT64_MAX),
        input.is_cpu if drop_ignored is None else bool(drop_ignored),
    )


def _with_flat_tokens(layer: Layer, target: Tensor) -> Layer:
    input, weight, bias = layer
    return Layer(input.reshape(target.shape[0], input.shape[-1]), weight, bias)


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
