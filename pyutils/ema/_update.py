"""``ema_update_``, and the checks on what it is given."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pyutils._core import torch_compat
from pyutils._core.checks import abbreviate, check_number
from pyutils._core.layout import check_strided, overlaps_itself
from pyutils._core.sharding import find_shards, is_dtensor
from pyutils._core.wrappers import match_names
from pyutils.ops.ema import Tensors, UpdatePlan, is_capturing, update_checked

Weights = Iterable[Tensor] | Mapping[str, Any] | nn.Module

_EPSILONS = {dtype: torch.finfo(dtype).eps for dtype in (torch.bfloat16, torch.float16)}
# By the first average's address and the number of pairs, for as long as that memory lives.
_plans: dict[tuple[int, int], UpdatePlan] = {}


def ema_update_(averages: Weights, tensors: Weights, decay: float | Tensor) -> None:
    """Move each average towards its tensor: ``average += (1 - decay) * (tensor - average)``.

    The pairs may mix dtypes, devices, layouts and sharding. Autograd records nothing.

    Args:
        averages: Tensors, a state dict, or a module, which stands for its parameters.
        tensors: Tensors in the same order, or a state dict or module that has the same names.
        decay: A number or a 0-d tensor in [0, 1]. The range of one on a GPU is not checked.

    Example:
        >>> student, teacher = nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False)
        >>> pyutils.ema_update_(teacher, student, 0.996)
    """
    averages, tensors = _pair_up(averages, tensors)
    decay = check_decay(decay)
    decays = decay.reshape(1) if isinstance(decay, Tensor) else (decay,)
    if not torch.compiler.is_compiling():
        averages, tensors = _reshard(averages, tensors)
    if torch_compat.is_eager():
        plan = _plans.get(_key(averages))  # type: ignore[arg-type]
        is_precise = plan and not any(_stalls(dtype, decay) for dtype in plan.dtypes)
        if plan and is_precise and plan.try_update(averages, tensors, decays):
            return
    for index, (average, tensor) in enumerate(zip(averages, tensors, strict=True)):
        check_pair(average, tensor, f"pair {index}")
        check_precision(average.dtype, decay)
        if torch.compiler.is_compiling() and is_dtensor(tensor) and not is_dtensor(average):
            raise ValueError(f"pair {index}: under torch.compile, reshard() the averages' model")
    plan = update_checked(averages, tensors, decays, [0] * len(averages))
    if plan and (key := _key(averages)):
        if key not in _plans:
            storage = torch_compat.dtensor_locals(averages[:1])[0].untyped_storage()
            weakref.finalize(storage, _plans.pop, key, None)
        _plans[key] = plan


def _key(averages: Tensors) -> tuple[int, int] | None:
    try:
        return torch_compat.dtensor_locals(averages[:1])[0].data_ptr(), len(averages)
    except (IndexError, AttributeError, RuntimeError):  # nothing, or no dense tensor
        return None


def _pair_up(averages: Any, tensors: Any) -> tuple[Tensors, Tensors]:
    if isinstance(averages, Tensor) or isinstance(tensors, Tensor):
        raise TypeError("averages and tensors must be lists of tensors, not single tensors")
    ours, theirs = _by_name(averages), _by_name(tensors)
    if ours is not None and theirs is not None:
        matches = match_names(theirs, ours)
        if missing := [name for name in ours if name not in matches]:
            raise ValueError(f"tensors has no {abbreviate(missing)}, which averages has")
        return tuple(ours[name] for name in matches), tuple(theirs[n] for n in matches.values())
    if ours is not None or theirs is not None:
        raise TypeError("averages and tensors must both have names, or both be lists of tensors")
    # A generator that has not started has a frame, and may rightly turn out to be empty.
    may_be_spent = isinstance(averages, Iterator) and not getattr(averages, "gi_frame", None)
    averages, tensors = tuple(averages), tuple(tensors)
    if may_be_spent and not averages:
        raise ValueError("averages is an iterator that has been used up: keep a list instead")
    if len(averages) != len(tensors):
        raise ValueError(f"got {len(averages)} averages for {len(tensors)} tensors")
    return averages, tensors


def _by_name(weights: Any) -> dict[str, Tensor] | None:
    if isinstance(weights, nn.Module) and not isinstance(weights, nn.ParameterList):
        return dict(weights.named_parameters(remove_duplicate=False))
    if isinstance(weights, Mapping):
        return {name: value for name, value in weights.items() if isinstance(value, Tensor)}
    return None


def _reshard(averages: Tensors, tensors: Tensors) -> tuple[Tensors, Tensors]:
    """FSDP2 would drop an update to a gathered copy, and not show one to the shard behind it."""
    if not (groups := torch_compat.gathered_groups()):
        return averages, tensors
    (averages, owners), (tensors, _) = find_shards(averages, groups), find_shards(tensors, groups)
    if any(group.in_forward for group in owners):
        raise RuntimeError(
            "FSDP2 has gathered these averages for the forward pass that is running. Update them "
            "outside it, or give their module a fully_shard of its own"
        )
    for group in owners:
        group.reshard()
    return averages, tensors


def check_decay(decay: float | Tensor) -> float | Tensor:
    """Return a float, or the tensor itself if reading it would stall a device or a trace."""
    if isinstance(decay, Tensor):
        if decay.dim() != 0 or not decay.is_floating_point():
            shape = tuple(decay.shape)
            raise ValueError(f"a tensor decay must be a 0-d float, got {decay.dtype} {shape}")
        if not is_free_to_read(decay):
            return decay.detach()
        decay = decay.item()
    return check_number("decay", decay, 0, 1)


def is_free_to_read(tensor: Tensor) -> bool:
    return tensor.is_cpu and torch_compat.is_eager()


def _stalls(dtype: torch.dtype | None, decay: float | Tensor) -> bool:
    return dtype in _EPSILONS and not isinstance(decay, Tensor) and 0 < 1 - decay < _EPSILONS[dtype]


def check_precision(dtype: torch.dtype | None, decay: float | Tensor) -> None:
    if dtype in _EPSILONS and torch_compat.is_eager() and not is_capturing():
        decay = float(decay)
    if _stalls(dtype, decay):
        raise ValueError(
            f"at a decay of {decay}, rounding would keep a {dtype} average from moving. "
            "Keep it in float32, and run its model under autocast"
        )


def check_tensor(tensor: Tensor, name: str) -> None:
    check_strided(name, tensor)
    if hasattr(tensor, "ds_id") and tensor.numel() == 0:
        raise ValueError(
            f"{name}: DeepSpeed ZeRO-3 has emptied this parameter, so it cannot be averaged. "
            "Use ZeRO stage 1 or 2, or FSDP2"
        )


def check_pair(average: Tensor, tensor: Tensor, name: str) -> None:
    check_tensor(average, name)
    check_tensor(tensor, name)
    if average.shape != tensor.shape:
        shapes = f"{tuple(average.shape)} and {tuple(tensor.shape)}"
        raise ValueError(f"{name}: the average and the tensor have shapes {shapes}")
    if _kind(average.dtype) != _kind(tensor.dtype):
        raise TypeError(f"{name}: a {average.dtype} average cannot follow a {tensor.dtype} tensor")
    if tensor.is_meta and not average.is_meta:
        raise ValueError(f"{name}: the tensor is on the meta device, and has no values")
    if overlaps_itself(average):
        raise ValueError(f"{name}: elements of the average share memory, as after expand()")


def _kind(dtype: torch.dtype) -> object:
    return float if dtype.is_floating_point else complex if dtype.is_complex else dtype
