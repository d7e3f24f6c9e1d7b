"""A mixed-precision training step that reports the gradient norm."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from pyutils._core.checks import check_number
from pyutils._core.sharding import full_tensor

Parameters = Tensor | Iterable[Tensor]


def get_grad_norm_(parameters: Parameters, norm_type: float = 2.0) -> Tensor:
    """Return the norm of all the gradients as a 0-d tensor, which is 0 if there are none.

    Under FSDP2 every rank must call it.
    """
    gradients = [p.grad for p in _listed(parameters) if p.grad is not None]
    return full_tensor(torch.nn.utils.get_total_norm(gradients, float(norm_type)))


class NativeScalerWithGradNormCount:
    """Runs backward, clips and steps, with a ``GradScaler``. With no GPU it does not scale."""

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
        """Return the gradient norm before clipping, or None if ``update_grad`` is false.

        Args:
            loss: What to differentiate.
            optimizer: What to step. Its gradients are not zeroed.
            clip_grad: The largest norm to allow. None and 0 mean no clipping.
            parameters: Those to measure and clip, by default the optimizer's.
            create_graph: As in ``backward``.
            update_grad: False only accumulates the gradients.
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
