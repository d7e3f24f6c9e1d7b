"""Checks the arguments of the losses, and puts them in the form that the ops take."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyutils._core.checks import INT64_MAX, check_choice, check_int, check_number
from pyutils._core.layout import check_strided
from pyutils.ops.cross_entropy_fallback import REDUCTIONS, Options, mean_shares
from pyutils.ops.logits import MEAN, Weights, accumulator, denominator
from pyutils.ops.token_stats_fallback import StatsOptions

_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INDEX_DTYPES = (torch.int64, torch.int32, torch.uint8)
_FLOAT32_TINY, _FLOAT32_MAX = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max


class TokenStats(NamedTuple):
    """What ``token_stats`` returns."""

    log_prob: Tensor
    entropy: Tensor
    prediction: Tensor


def _check_ignore_index(ignore_index: int) -> int:
    return check_int("ignore_index", ignore_index, -INT64_MAX - 1, INT64_MAX)


def check_divisor(name: str, value: float) -> float:
    """The kernels need both it and its inverse as float32."""
    return check_number(name, value, _FLOAT32_TINY, _FLOAT32_MAX)


def check_reduction(reduction: str) -> int:
    check_choice("reduction", reduction, REDUCTIONS)
    return REDUCTIONS.index(reduction)


def check_options(
    ignore_index: int,
    reduction: str,
    smoothing: float,
    z_loss: float,
    softcap: float | None,
    dtype: torch.dtype | None,
    skip_masked: bool = False,
) -> Options:
    if dtype is not None:
        check_choice("dtype", dtype, _FLOAT_DTYPES)
    if skip_masked is not False:
        check_choice("skip_masked", skip_masked, (False, True))
    return Options(
        _check_ignore_index(ignore_index),
        check_reduction(reduction),
        check_number("label_smoothing", smoothing, 0, 1),
        check_number("z_loss", z_loss, 0, _FLOAT32_MAX),
        0.0 if softcap is None else check_divisor("softcap", softcap),
        bool(skip_masked),
    )


def check_stats_options(
    ignore_index: int, temperature: float, softcap: float | None
) -> StatsOptions:
    return StatsOptions(
        _check_ignore_index(ignore_index),
        check_divisor("temperature", temperature),
        0.0 if softcap is None else check_divisor("softcap", softcap),
    )


def check_floating(name: str, value: Tensor) -> None:
    check_strided(name, value)
    if value.dtype not in _FLOAT_DTYPES:
        raise TypeError(f"{name} must be float64, float32, bfloat16 or float16, got {value.dtype}")
    if value.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension, got a 0-d tensor")


def check_on_device(name: str, value: Tensor, input: Tensor) -> None:
    check_strided(name, value)
    if value.device != input.device:
        raise ValueError(f"{name} is on {value.device}, but the input is on {input.device}")


def check_class_dim(class_dim: int, input: Tensor) -> int:
    dims = input.dim()
    if dims == 1 and class_dim == 1:
        return 0  # a single row, as torch reads it
    if check_int("class_dim", class_dim, -dims) >= dims:
        raise ValueError(f"class_dim {class_dim} is out of range for a {dims}-D input")
    return class_dim % dims


def _one_for_each_row(name: str, value: Tensor, rows: torch.Size) -> Tensor:
    if value.shape == rows:
        return value
    # Where either side is flat, there is only one way to pair them up.
    if min(value.dim(), len(rows)) > 1 or value.numel() != math.prod(rows):
        shapes = f"{tuple(rows)}, one for each row of logits, got {tuple(value.shape)}"
        raise ValueError(f"{name} must have shape {shapes}")
    return value.reshape(rows)


def check_indices(target: Tensor, rows: torch.Size) -> Tensor:
    if target.dtype not in _INDEX_DTYPES:
        raise TypeError(
            f"target must hold class indices as int64 or int32, got {target.dtype} of shape "
            f"{tuple(target.shape)}; probabilities need the shape of the logits"
        )
    target = _one_for_each_row("target", target, rows)
    return (target if target.dtype == torch.int64 else target.long()).contiguous()


def check_stats_target(target: Tensor, rows: torch.Size) -> Tensor:
    """Return int64 ids, with a last dimension for those of each row."""
    if target.dtype not in _INDEX_DTYPES:
        raise TypeError(f"target must hold class indices as int64 or int32, got {target.dtype}")
    if target.shape == rows:
        return target.long().unsqueeze(-1)
    if target.dim() == 0 or target.shape[:-1] != rows or target.shape[-1] == 0:
        raise ValueError(
            f"target must have shape {tuple(rows)}, one id for each row of logits, or that and a "
            f"last dimension of one or more ids, got {tuple(target.shape)}"
        )
    return target.long()


def check_classes(classes: int) -> None:
    if classes == 0:
        raise ValueError("the logits have no classes")


def check_weights(
    weight: Tensor | None,
    token_weight: Tensor | None,
    normalizer: float | Tensor | None,
    input: Tensor,
    rows: torch.Size,
    classes: int,
    reduction: int,
) -> Weights:
    check_classes(classes)
    if weight is None and token_weight is None and normalizer is None:
        return Weights(None, None, None)
    dtype = accumulator(input.dtype)

    def convert(name: str, value: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
        if value is None:
            return None
        check_on_device(name, value, input)
        if value.shape != shape:
            raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(value.shape)}")
        if value.is_complex():
            raise TypeError(f"{name} must be real, got {value.dtype}")
        return value.to(dtype)

    if isinstance(token_weight, Tensor):
        token_weight = _one_for_each_row("token_weight", token_weight, rows)
    if normalizer is not None and reduction != MEAN:
        raise ValueError("normalizer replaces a mean's denominator, so it needs reduction='mean'")
    if isinstance(normalizer, Tensor):
        check_strided("normalizer", normalizer)
        normalizer = normalizer.to(input.device, non_blocking=normalizer.is_cpu)
    elif normalizer is not None:
        value = check_number("normalizer", normalizer, 0)
        # With torch.full, each new value would be compiled in afresh.
        normalizer = torch.ones((), dtype=dtype, device=input.device) * value
    return Weights(
        convert("weight", weight, (classes,)),
        convert("token_weight", token_weight, rows),
        convert("normalizer", normalizer, ()),
    )


def balance_z_loss(weights: Weights, target: Tensor, options: Options) -> Weights:
    """Keep the class weights out of the z-loss, for a mean over class indices.

    That mean divides by the weights of the targets, the z-loss included. Scaling the weights so
    that they add up to the number of tokens leaves the cross-entropy as it was.
    """
    is_divided_by_them = options.reduction == MEAN and weights.normalizer is None
    if weights.classes is None or not (options.z_loss and is_divided_by_them):
        return weights
    tokens, weighted = (
        denominator(mean_shares(target, given, options, weights.classes.dtype), given)
        for given in (weights._replace(classes=None), weights)
    )
    return weights._replace(classes=weights.classes * (tokens / weighted))


def autocast_dtype(input: Tensor) -> torch.dtype | None:
    kind = input.device.type
    is_on = not input.is_meta and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def result_dtype(dtype: torch.dtype | None, input: Tensor, *factors: Tensor | None) -> torch.dtype:
    """``dtype``, or what torch's loss would have: the input's, promoted by any ``factors``."""
    if dtype is not None:
        return dtype
    dtype = input.dtype
    for factor in factors:
        dtype = dtype if factor is None else torch.promote_types(dtype, factor.dtype)
    return torch.float32 if dtype.itemsize == 2 and autocast_dtype(input) else dtype
