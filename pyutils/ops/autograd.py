"""What the hand-written backward passes share."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from pyutils._core import torch_compat


def is_learned(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def allows_own_backward(*tensors: Tensor | None) -> bool:
    """Whether a hand-written backward may stand in for autograd, with or without a kernel."""
    for tensor in tensors:
        if tensor is not None and type(tensor) not in torch_compat.ORDINARY_TYPES:
            return False
    return torch_compat.is_eager()


def wants_differentiable_backward(*grads: Tensor | None) -> bool:
    """Whether this backward pass is itself being differentiated or batched."""
    for grad in grads:
        if grad is not None and torch_compat.is_batched_gradient(grad):
            return True
    return torch.is_grad_enabled() or torch_compat.transform_is_active()


def differentiate(
    function: Callable[..., Tensor | Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    grads: Tensor | Sequence[Tensor | None],
) -> list[Any]:
    """A backward pass in plain torch, with a gradient for each input that requires one.

    ``function`` returns one tensor for each of ``grads``. Those whose gradient is None are skipped.
    """
    create_graph = torch.is_grad_enabled()
    device = next(tensor.device for tensor in inputs if tensor is not None)
    with torch.enable_grad(), _without_autocast(device):
        # Fresh views, since one input may have been computed from another, as with tied weights.
        views = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        results: Any = function(*views)
        is_single = isinstance(grads, Tensor)
        pairs = [(results, grads)] if is_single else zip(results, grads, strict=True)
        outputs, upstream = zip(*(pair for pair in pairs if pair[1] is not None), strict=True)
        learned = [view for view in views if view is not None and view.requires_grad]
        found = iter(torch.autograd.grad(outputs, learned, upstream, create_graph=create_graph))
    return [next(found) if view is not None and view.requires_grad else None for view in views]


def _without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """The inputs have the dtypes that forward chose, whatever surrounds the backward call."""
    has_autocast = torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if has_autocast else nullcontext()


def for_first_input(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    """What a backward pass returns when only the first input has a gradient."""
    return (grad,) + (None,) * (len(ctx.needs_input_grad) - 1)
