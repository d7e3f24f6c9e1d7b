"""The gradients that an optimizer has yet to apply, which a checkpoint must hold."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from pyutils._core.optimizers import known_shape, parameters, wrapped_optimizers
from pyutils._core.sharding import is_dtensor
from pyutils._core.torch_compat import dtensor_locals, runs_step_hooks, tensor_version

# The attribute in which a gradient keeps the version that it had at the last step.
_APPLIED = "_pyutils_applied_version"
# The optimizers that have the hook, with the steps that it has seen.
_steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()


class PendingGradients:
    """Tells the gradients that await a step from those that a step has left behind.

    One that no step is known to have applied counts as pending.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        is_hooked = isinstance(optimizer, Optimizer) and runs_step_hooks(optimizer)
        self._stepped = [optimizer] if is_hooked else wrapped_optimizers(optimizer)
        # The hook outlives this object, since a script may make a new one for each save.
        for stepped in self._stepped:
            if stepped not in _steps:
                _steps[stepped] = 0
                stepped.register_step_post_hook(_mark_applied)

    def count_steps(self) -> int:
        return sum(_steps[stepped] for stepped in self._stepped)

    def find(self) -> dict[int, Tensor]:
        """Return the pending gradients, by the index of their parameter."""
        found = {
            index: param.grad.detach()
            for index, param in enumerate(parameters(self._optimizer))
            if param.grad is not None and not _was_applied(param.grad)
        }
        # `zero_grad` may fill in zeros. Shards are not asked, since the ranks could disagree.
        is_dense = all(not (is_dtensor(x) or x.is_sparse) for x in found.values())
        return {} if is_dense and not any(x.any() for x in found.values()) else found

    @torch.no_grad()
    def replace(self, gradients: Mapping[int, Tensor]) -> None:
        """Make ``gradients`` the pending ones. That of a parameter since resized is dropped."""
        pending = self.find()
        for index, param in enumerate(parameters(self._optimizer)):
            if (saved := gradients.get(index)) is None or saved.shape != known_shape(param):
                if index in pending:
                    param.grad = None
            elif saved.is_sparse:
                param.grad = saved.to(param.device)
            else:
                param.grad = torch.empty_like(param, dtype=param.grad_dtype).copy_(saved)


def _mark_applied(optimizer: Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling():
        _steps[optimizer] = _steps.get(optimizer, 0) + 1
        for param in parameters(optimizer):
            if (gradient := param.grad) is not None:
                setattr(gradient, _APPLIED, _writes_to(gradient))


def _was_applied(gradient: Tensor) -> bool:
    return getattr(gradient, _APPLIED, None) == _writes_to(gradient)


def _writes_to(gradient: Tensor) -> int:
    # FSDP2 accumulates into the shard, which the DTensor's own counter does not see.
    return sum(map(tensor_version, (gradient, *dtensor_locals([gradient]))))
