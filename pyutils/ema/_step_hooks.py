"""Calls a function once for each step that an optimizer really takes, through any wrappers."""

from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from pyutils._core.optimizers import wrapped_optimizers
from pyutils._core.torch_compat import runs_step_hooks
from pyutils.ema._update import is_free_to_read


class StepHooks(RemovableHandle):
    """``callback`` gets None, or a flag on the device that is nonzero if the step was skipped.

    A wrapper may hold steps back, as accelerate's does to accumulate gradients, so only the
    optimizers inside it can tell that one was taken. It may also finish the step, as
    ``ZeroRedundancyOptimizer`` does by sharing out the weights, so the callback waits for it.
    """

    def __init__(self, optimizer: Optimizer, callback: Callable[[Tensor | None], None]) -> None:
        if not isinstance(optimizer, Optimizer):
            raise _refusal(optimizer, "is no torch.optim.Optimizer")
        found = [optimizer] if runs_step_hooks(optimizer) else wrapped_optimizers(optimizer)
        if len(found) != 1:
            reason = f"runs no step hooks, and wraps {len(found)} optimizers that do"
            raise _refusal(optimizer, reason)
        (outer,) = found
        inner = wrapped_optimizers(outer)
        self._callback = callback
        self._in_step = self._has_stepped = False
        self._wraps = bool(inner)
        self._handles = [
            outer.register_step_pre_hook(self._before),
            outer.register_step_post_hook(self._after),
            *(wrapped.register_step_post_hook(self._after_inner) for wrapped in inner),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _before(self, *_: object) -> None:
        self._in_step, self._has_stepped = True, not self._wraps

    def _after_inner(self, optimizer: Optimizer, *_: object) -> None:
        if self._in_step:
            self._has_stepped = True
        else:  # The wrapper steps through a method of its own, as SAM's `second_step` does.
            self._report(optimizer)

    def _after(self, optimizer: Optimizer, *_: object) -> None:
        # A `step` that calls its base class's runs the hooks twice.
        has_stepped, self._in_step, self._has_stepped = self._has_stepped, False, False
        if has_stepped:
            self._report(optimizer)

    def _report(self, optimizer: Optimizer) -> None:
        # GradScaler calls a fused optimizer even on overflow, and tells it so by this attribute.
        skipped = getattr(optimizer, "found_inf", None)
        if isinstance(skipped, Tensor) and not is_free_to_read(skipped):
            self._callback(skipped)
        elif not skipped:
            self._callback(None)


def _refusal(optimizer: object, reason: str) -> TypeError:
    return TypeError(
        f"optimizer must be a torch optimizer or wrap one, but {type(optimizer).__name__} "
        f"{reason}: call update() after each step instead"
    )
