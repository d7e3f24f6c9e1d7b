"""Fitting an optimizer's state to parameters that have changed size."""

from typing import Any

import torch
import torch.nn.functional as F

# The state that torch's optimizers keep for each element of a parameter.
_MOMENTS = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer"}
    | {"square_avg", "grad_avg", "acc_delta", "sum", "ax", "prev", "step_size"}
)


@torch.no_grad()
def interpolate_optimizer(optimizer: torch.optim.Optimizer, visible: bool = False) -> None:
    """Resize the optimizer's moments to their parameters, as after growing a position embedding.

    Interpolation is linear, along a vector's only dimension and otherwise along all but the last.
    If any moment cannot be resized, this raises `ValueError` and changes nothing.

    Args:
        optimizer: One of torch's, whose state has just been loaded.
        visible: Whether to print each change of shape.

    Example:
        >>> weight = nn.Parameter(torch.ones(3))
        >>> optimizer = torch.optim.SGD([weight], momentum=0.9)
        >>> optimizer.state[weight]["momentum_buffer"] = torch.ones(2)
        >>> pyutils.interpolate_optimizer(optimizer, visible=True)
        Resizing momentum_buffer from (2,) to (3,)
    """
    moments: list[tuple[torch.Tensor, dict[str, Any], str]] = [
        (param, optimizer.state[param], key)
        for group in optimizer.param_groups
        for param in group["params"]
        for key, value in optimizer.state.get(param, {}).items()
        if is_moment(key, value)
    ]
    for param, state, key in moments:
        old, new = tuple(state[key].shape), tuple(param.shape)
        if not can_resize(old, new):
            raise ValueError(
                f"cannot resize the optimizer's {key} from {old} to {new}: "
                "the number of dimensions and the size of the last must stay the same"
            )
    for param, state, key in moments:
        moment = state[key]
        if visible and moment.shape != param.shape:
            print(f"Resizing {key} from {tuple(moment.shape)} to {tuple(param.shape)}")
        if moment.shape != param.shape or moment.stride() != param.stride():
            # Fused optimizers pair elements by their place in memory.
            resized = torch.empty_like(param, dtype=moment.dtype)
            state[key] = resized.copy_(_resize(moment, param.shape))


def is_moment(key: Any, value: Any) -> bool:
    return key in _MOMENTS and isinstance(value, torch.Tensor) and not value.is_sparse


def can_resize(old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    return len(old) == len(new) and (len(new) <= 1 or old[-1] == new[-1])


def _resize(moment: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    if moment.numel() == 0 or shape.numel() == 0:
        return moment.new_zeros(shape)
    if moment.is_complex():
        return torch.complex(_resize(moment.real, shape), _resize(moment.imag, shape))
    moment = moment.to(torch.promote_types(moment.dtype, torch.float32))
    # Linear interpolation is separable, so one dimension at a time serves any number of them.
    for dim, size in enumerate(shape):
        if moment.shape[dim] != size:
            lines = moment.movedim(dim, -1)
            flat = lines.reshape(1, -1, lines.shape[-1])
            flat = F.interpolate(flat, size, mode="linear", align_corners=False)
            moment = flat.reshape(*lines.shape[:-1], size).movedim(-1, dim)
    return moment
