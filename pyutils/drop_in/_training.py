"""The small parts of a training loop: its step, its schedule and some tensor helpers."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyutils._core.checks import check_int, check_number
from pyutils._core.sharding import full_tensor
from pyutils._core.torch_compat import BATCH_NORM_BASE

Parameters = Tensor | Iterable[Tensor]

# The lazy classes become ordinary batch norms only at their first forward.
_BATCH_NORMS = (BATCH_NORM_BASE, nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d)


def get_grad_norm_(parameters: Parameters, norm_type: float = 2.0) -> Tensor:
    """Measure all the gradients as one vector. Under FSDP2 every rank must call it.

    Args:
        parameters: A tensor or several. Those with no gradient are skipped.
        norm_type: The order of the norm, which may be ``inf``.

    Returns:
        A 0-d tensor, which is 0 if there are no gradients.

    Example:
        >>> pyutils.get_grad_norm_(nn.Linear(2, 2).parameters())
        tensor(0.)
    """
    gradients = [p.grad for p in _listed(parameters) if p.grad is not None]
    return full_tensor(torch.nn.utils.get_total_norm(gradients, float(norm_type)))


class NativeScalerWithGradNormCount:
    """Runs backward, clips and steps, with a ``GradScaler``. With no GPU it does not scale.

    Example:
        >>> model = nn.Linear(1, 1, bias=False)
        >>> optimizer = torch.optim.SGD(model.parameters())
        >>> scaler = pyutils.NativeScalerWithGradNormCount()
        >>> scaler(model(torch.tensor([3.0])).sum(), optimizer, clip_grad=1.0)
        tensor(3.)
    """

    state_dict_key = "amp_scaler"

    def __init__(self) -> None:
        self._scaler = torch.amp.GradScaler("cuda", enabled=torch.cuda.is_available())

    def __call__(
        self,
        loss: Tensor,
        optimizer: torch.optim.Optimizer,
        clip_grad: float | None = None,
        parameters: Parameters | None = None,
        create_graph: bool = False,
        update_grad: bool = True,
    ) -> Tensor | None:
        """Take one step.

        Args:
            loss: What to differentiate.
            optimizer: What to step. Its gradients are not zeroed.
            clip_grad: The largest norm to allow. None and 0 mean no clipping.
            parameters: Those to measure and clip, by default the optimizer's.
            create_graph: As in ``backward``.
            update_grad: False only accumulates the gradients.

        Returns:
            The gradient norm before clipping, or None if ``update_grad`` is false.
        """
        if clip_grad is not None and clip_grad != torch.inf:
            check_number("clip_grad", clip_grad, 0)
        self._scaler.scale(loss).backward(create_graph=create_graph)
        if not update_grad:
            return None
        if parameters is None:
            parameters = (p for group in optimizer.param_groups for p in group["params"])
        self._scaler.unscale_(optimizer)
        if clip_grad:
            norm = full_tensor(torch.nn.utils.clip_grad_norm_(_listed(parameters), clip_grad))
        else:
            norm = get_grad_norm_(parameters)
        self._scaler.step(optimizer)
        self._scaler.update()
        return norm

    def state_dict(self) -> dict[str, Any]:
        """Return the ``GradScaler``'s state. With no GPU its ``"scale"`` is 1."""
        return self._scaler.state_dict() or _unscaled_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore a state. One that was saved with no GPU leaves the scale as it is."""
        # A scale of 1 would let float16 gradients underflow for thousands of steps.
        if state_dict and state_dict != _unscaled_state():
            self._scaler.load_state_dict(state_dict)


def _unscaled_state() -> dict[str, Any]:
    return torch.amp.GradScaler("cpu", init_scale=1.0).state_dict()


def _listed(parameters: Parameters) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def cosine_scheduler(
    base_value: float,
    final_value: float,
    epochs: int,
    niter_per_ep: int,
    warmup_epochs: float = 0,
    start_warmup_value: float = 0,
    warmup_steps: int = -1,
) -> np.ndarray:
    """Make a value for each step: a linear warm-up with both of its ends, then half a cosine.

    Args:
        base_value: Where the warm-up ends and the cosine starts.
        final_value: What the cosine would reach one step after the last.
        epochs: The length of the run.
        niter_per_ep: The steps in an epoch.
        warmup_epochs: The length of the warm-up.
        start_warmup_value: Where the warm-up starts.
        warmup_steps: If positive, it overrides ``warmup_epochs``.

    Returns:
        ``epochs * niter_per_ep`` float64 values.

    Example:
        >>> pyutils.cosine_scheduler(1.0, 0.0, 2, 2, warmup_epochs=1).tolist()
        [0.0, 1.0, 1.0, 0.5]
    """
    steps = check_int("epochs", epochs, 0) * check_int("niter_per_ep", niter_per_ep, 0)
    if warmup_steps > 0:
        warmup = check_int("warmup_steps", warmup_steps, 1)
    else:
        warmup = round(check_number("warmup_epochs", warmup_epochs, 0) * niter_per_ep)
    if warmup > steps:
        raise ValueError(
            f"the warm-up of {warmup} steps is longer than the run of {steps}: "
            "lower warmup_epochs or warmup_steps"
        )
    base, final = float(base_value), float(final_value)
    angles = np.pi * np.arange(steps - warmup) / max(steps - warmup, 1)
    decay = final + 0.5 * (base - final) * (1 + np.cos(angles))
    return np.concatenate([np.linspace(float(start_warmup_value), base, warmup), decay])


def has_batchnorms(model: nn.Module) -> bool:
    """Look for batch normalization, synchronized and lazy layers included.

    Args:
        model: Any module.

    Returns:
        Whether it is or contains a batch norm.

    Example:
        >>> pyutils.has_batchnorms(nn.Sequential(nn.BatchNorm2d(3)))
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    return any(isinstance(module, _BATCH_NORMS) for module in model.modules())


def gen_derangement(n: int) -> torch.Tensor:
    """Draw a permutation uniformly from those with no fixed point, with torch's generator.

    Args:
        n: The number of elements, which must not be 1.

    Returns:
        The numbers from 0 to ``n - 1``, as an int64 tensor.

    Example:
        >>> pyutils.gen_derangement(2)
        tensor([1, 0])
    """
    n = check_int("n", n, minimum=0)
    if n == 1:
        raise ValueError("n must not be 1: a single element has nowhere to move")
    positions = torch.arange(n)
    while True:  # About one permutation in e qualifies, whatever n is.
        permutation = torch.randperm(n)
        if not (permutation == positions).any():
            return permutation
