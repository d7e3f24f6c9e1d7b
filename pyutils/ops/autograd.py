"""What the ops' autograd formulas share."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from pyutils._core import torch_compat
from pyutils.ops.native import library

Function = Callable[..., Any]


def register(
    name: str, without_kernel: Function, fake: Function, setup_context: Function, backward: Function
) -> None:
    """Complete the op ``name``, whose backward op is ``<name>_backward_`` and returns nothing.

    ``without_kernel`` serves an exported graph that runs where there is no kernel.
    """
    op = f"pyutils::{name}"
    library.impl(name, without_kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=library)
    torch.library.register_fake(f"{op}_backward_", lambda *arguments: None, lib=library)
    torch.library.register_autograd(op, backward, setup_context=setup_context, lib=library)


def is_learned(*tensors: Tensor | None) -> bool:
    """Whether any of them is to get a gradient."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def has_derivative(tensor: Tensor) -> bool:
    """In either mode. Such a weight has a gradient even while it is 0, so its row must count."""
    return tensor.requires_grad or unpack_dual(tensor).tangent is not None


def is_ordinary(*tensors: Tensor | None) -> bool:
    """Whether this is eager code with no tensor subclass, so that the tensors hold real data."""
    return not has_subclass(*tensors) and torch_compat.is_eager()


def has_subclass(*tensors: Tensor | None) -> bool:
    return any(x is not None and type(x) not in torch_compat.ORDINARY_TYPES for x in tensors)


def savable(tensor: Any) -> Any:
    """Autograd cannot save what inference mode made, as a teacher's outputs often are."""
    can_save = tensor is None or torch.compiler.is_compiling() or not tensor.is_inference()
    return tensor if can_save else tensor.clone()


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
    """A backward pass by autograd, with a gradient for each input that requires one.

    ``function`` returns one tensor for each of ``grads``. Those whose gradient is None are skipped.
    """
    create_graph = torch.is_grad_enabled()
    device = next(tensor.device for tensor in inputs if tensor is not None)
    with torch.enable_grad(), without_autocast(device):
        # Fresh views, since one input may have been computed from another, as with tied weights.
        views = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        results: Any = function(*views)
        is_single = isinstance(grads, Tensor)
        pairs = [(results, grads)] if is_single else zip(results, grads, strict=True)
        outputs, upstream = zip(*(pair for pair in pairs if pair[1] is not None), strict=True)
        learned = [view for view in views if view is not None and view.requires_grad]
        found = iter(torch.autograd.grad(outputs, learned, upstream, create_graph=create_graph))
    return [next(found) if view is not None and view.requires_grad else None for view in views]


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """The inputs have the dtypes that forward chose, whatever surrounds the backward call."""
    has_autocast = torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if has_autocast else nullcontext()


def for_first_input(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    """What a backward pass returns when only the first input, or the first few, have a gradient."""
    return grads + (None,) * (len(ctx.needs_input_grad) - len(grads))
