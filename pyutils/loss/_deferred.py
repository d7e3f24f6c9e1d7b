"""Logits that are not computed until something other than the loss needs them."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyutils._core import torch_compat
from pyutils._core.nested import leaves, map_nested
from pyutils.loss._projection import RULES, Projection

_METADATA = {"shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "is_floating_point"}
_METADATA |= {"device", "is_cpu", "is_cuda", "is_nested", "requires_grad"}


class HeadCall:
    """What one call's logits share with all that are derived from them.

    Args:
        loss: Takes the place of ``F.cross_entropy`` on those logits.
    """

    def __init__(self, loss: Callable[..., Tensor], device: torch.device) -> None:
        self.loss: Callable[..., Tensor] | None = loss
        self.has_loss = False
        self.is_computed = False
        self.is_modified = False
        self.other_use: str | None = None  # the first that needed the logits
        self._device = device.type
        self.autocast_dtype = None
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            self.autocast_dtype = torch.get_autocast_dtype(device.type)
        self._autograd_state = torch_compat.autograd_state()
        self._pending: list[weakref.ref[DeferredLogits]] = []

    def autocast(self) -> torch.autocast:
        dtype = self.autocast_dtype
        return torch.autocast(self._device, dtype, enabled=dtype is not None)

    def is_current(self) -> bool:
        """False after the model's call, and in what checkpointing would run again after it."""
        return self.loss is not None and self._autograd_state == torch_compat.autograd_state()

    def track(self, value: Any, projection: Projection | None = None) -> Any:
        if type(value) is not Tensor or not value.is_floating_point():
            return value
        logits = value.as_subclass(Logits)
        logits.call, logits.projection, logits.value = self, projection, value
        return logits

    def defer(self, projection: Projection, function: Any, *args: Any) -> "Logits":
        """Stand in for ``function(*args)``, whose closed form is ``projection``."""
        if torch.compiler.is_compiling():  # which drops the result if nothing uses it
            return self.track(function(*map(_value, args)), projection)
        with torch_compat.without_torch_function():
            logits = _Defer.apply(self, projection, function, *args)
        logits.call, logits.projection, logits.step = self, projection, (function, args)
        self._pending.append(weakref.ref(logits))
        return logits

    def compute(self) -> None:
        """Run every deferred step now, and in order, so that in-place changes find them done."""
        self.is_computed = True
        if not self._pending:
            return
        pending, self._pending = [reference() for reference in self._pending], []
        grad_enabled, hooks = self._autograd_state
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.autocast())
            stack.enter_context(torch.set_grad_enabled(grad_enabled))
            if torch_compat.autograd_state()[1] != hooks:
                restored = hooks or (Tensor.detach, lambda tensor: tensor)
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*restored))
            for logits in pending:
                if logits is not None:
                    function, args = logits.step
                    logits.value = function(*map(_value, args))

    def close(self) -> None:
        """Compute any logits that outlive the model's call, while the weights are still theirs."""
        self.loss = None
        if not self.is_computed and any(reference() is not None for reference in self._pending):
            self.other_use = "keeps them"
            self.compute()


class Logits(Tensor):
    """A head's output, or a tensor derived from it, that knows when it reaches the loss."""

    call: HeadCall
    projection: Projection | None
    value: Tensor

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = function.__name__
        name = function.__self__.__name__ if name == "__get__" else name
        if name in _METADATA:
            with torch_compat.without_torch_function():
                return function(*args, **kwargs)
        if name in ("mul", "add", "__mul__", "__add__") and len(args) == 2 and not kwargs:
            args = args if isinstance(args[0], Logits) else args[::-1]
        logits = args[0] if args else None
        if not (isinstance(logits, Logits) and logits.call.is_current()):
            return _on_values(name, function, args, kwargs)

        call, rule = logits.call, RULES.get(name)
        if function is F.cross_entropy and call.loss is not None:
            call.has_loss = True
            return call.loss(*args, **kwargs)
        if rule is not None and logits.projection is not None and not call.is_computed:
            projection = rule(logits.projection, function, *args[1:], **kwargs)
            if projection is not None:
                return call.defer(projection, lambda *inputs: function(*inputs, **kwargs), *args)
        result = _on_values(name, function, args, kwargs)
        # The options of the loss still apply to what has the look of logits.
        if isinstance(result, Tensor) and (rule is not None or result.shape == logits.shape):
            return call.track(result)
        return result


class DeferredLogits(Logits):
    """Logits with no storage. Their value, once computed, is another tensor."""

    step: tuple[Callable[..., Tensor], tuple[Any, ...]]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _on_values(function.__name__, function, args, kwargs or {})


class _Defer(torch.autograd.Function):
    """Gives gradients a way back from what bypasses ``__torch_function__``, as a Function does."""

    @staticmethod
    def forward(ctx: Any, call: HeadCall, like: Projection, function: Any, *args: Any) -> Tensor:
        ctx.call, ctx.function, ctx.args = call, function, args
        options: Any = {"dtype": like.dtype, "device": like.hidden.device}
        return torch_compat.tensor_without_storage(DeferredLogits, like.shape, **options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.call.is_modified:
            raise RuntimeError(
                "fuse_loss cannot follow logits that are changed in place and also passed to an "
                "autograd.Function. Change them out of place"
            )
        args, needed = [*map(real, ctx.args)], ctx.needs_input_grad[3:]

        def step(*inputs: Tensor) -> Tensor:
            rest = iter(inputs)
            with ctx.call.autocast():
                return ctx.function(*(next(rest) if n else a for a, n in zip(args, needed)))  # noqa: B905

        inputs = tuple(arg for arg, need in zip(args, needed, strict=True) if need)
        grads = iter(torch.autograd.functional.vjp(step, inputs, grad, torch.is_grad_enabled())[1])
        return None, None, None, *(next(grads) if need else None for need in needed)


def real(value: Any) -> Any:
    """The ordinary tensor for which logits stand. Anything else stays as it is."""
    if isinstance(value, Logits):
        value.call.compute()
    return _value(value)


def _value(value: Any) -> Any:
    return value.value if isinstance(value, Logits) else value


def _on_values(name: str, function: Any, args: Any, kwargs: Any) -> Any:
    for leaf in leaves((args, kwargs)):
        if isinstance(leaf, Logits) and not (leaf.call.is_computed and name in RULES):
            leaf.call.other_use = leaf.call.other_use or f"calls {name} on them"
    is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    if is_in_place and isinstance(args[0], Logits) and args[0].call.is_current():
        args[0].call.is_modified = True
    args, kwargs = map_nested(real, (args, kwargs))
    return function(*args, **kwargs)
