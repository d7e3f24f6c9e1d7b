"""Logits that are not computed until something other than the loss needs them.

Between its head and its loss a model may scale, cap, slice and cast the logits. Recording those
steps as they happen takes the place of a table of architectures.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyutils._core.nested import map_nested
from pyutils.loss import linear_cross_entropy

Step = Callable[[Tensor], Tensor]


class DeferredHead:
    """Stands in for a linear head's ``forward`` during one call of the model."""

    def __init__(self, layer: nn.Linear) -> None:
        self.layer = layer
        self.fused = False
        self.materialized = False

    def __call__(self, input: Tensor) -> "DeferredLogits":
        kind = input.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        layer = (input, self.layer.weight, self.layer.bias)
        return DeferredLogits(self, layer, autocast, torch.is_grad_enabled())


class DeferredLogits:
    """``linear(*layer) * scale``, or with a ``cap``, ``cap * tanh(linear(*layer) * scale)``.

    It is not a tensor, but any use that it cannot record goes to the real logits.
    """

    def __init__(
        self,
        head: DeferredHead,
        layer: tuple[Tensor, Tensor, Tensor | None],
        autocast: torch.dtype | None,
        grad_enabled: bool,
    ) -> None:
        self._head = head
        self._layer = layer
        self._autocast = autocast
        self._grad_enabled = grad_enabled
        self._scale = 1.0
        self._cap: float | None = None
        self._steps: tuple[Step, ...] = ()
        self._real: Tensor | None = None
        hidden = layer[0]
        self.device = hidden.device
        self.dtype = autocast if autocast and hidden.dtype != torch.float64 else hidden.dtype

    @property
    def is_deferred(self) -> bool:
        return self._real is None

    def materialize(self) -> Tensor:
        """The logits that the stock model has at this point. They are computed once."""
        if self._real is None:
            with self._autocast_of_the_head(), torch.set_grad_enabled(self._grad_enabled):
                logits = F.linear(*self._layer)
                for step in self._steps:
                    logits = step(logits)
            self._real = logits
            self._head.materialized = True
        return self._real

    def cross_entropy(self, target: Tensor, **options: Any) -> Tensor:
        hidden, weight, bias = self._layer
        # c tanh(s x) is the softcap, at |c|, of c s x.
        scale = self._scale if self._cap is None else self._scale * self._cap
        softcap = None if self._cap is None else abs(self._cap)
        if abs(scale - 1) > 1e-12:
            hidden, bias = hidden * scale, None if bias is None else bias * scale
        self._head.fused = True
        with self._autocast_of_the_head():
            return linear_cross_entropy(
                hidden, weight, target, linear_bias=bias, softcap=softcap, **options
            )

    def _autocast_of_the_head(self) -> torch.autocast:
        return torch.autocast(self.device.type, self._autocast, enabled=self._autocast is not None)

    def _then(self, step: Step | None) -> "DeferredLogits":
        result = DeferredLogits(self._head, self._layer, self._autocast, self._grad_enabled)
        result._scale, result._cap, result.dtype = self._scale, self._cap, self.dtype
        result._steps = self._steps if step is None else (*self._steps, step)
        return result

    def _can_scale_by(self, factor: Any) -> bool:
        return self.is_deferred and isinstance(factor, (int, float)) and 0 < abs(factor) < math.inf

    def _scaled(self, factor: float, step: Step) -> "DeferredLogits":
        result = self._then(step)
        if self._cap is None:
            result._scale = self._scale * factor
        else:
            result._cap = self._cap * factor
        return result

    def __mul__(self, factor: Any) -> Any:
        if not self._can_scale_by(factor):
            return self.materialize() * factor
        return self._scaled(factor, lambda logits: logits * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        if not self._can_scale_by(divisor):
            return self.materialize() / divisor
        return self._scaled(1 / divisor, lambda logits: logits / divisor)

    def tanh(self) -> Any:
        if not self.is_deferred or self._cap is not None:
            return self.materialize().tanh()
        result = self._then(torch.tanh)
        result._cap = 1.0
        return result

    def __getitem__(self, index: Any) -> Any:
        slices = _slice_for_each_dim(index, self.ndim) if self.is_deferred else None
        if slices is None:
            return self.materialize()[index]
        hidden, weight, bias = self._layer
        if (classes := slices[-1]) != slice(None):
            weight, bias = weight[classes], None if bias is None else bias[classes]
        result = self._then(None)
        result._layer = (hidden[slices[:-1]], weight, bias)
        return result

    def to(self, *args: Any, **kwargs: Any) -> Any:
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if not (self.is_deferred and like.device == self.device and like.is_floating_point()):
            return self.materialize().to(*args, **kwargs)
        dtype = like.dtype
        result = self._then(lambda logits: logits.to(dtype))
        result.dtype = dtype
        return result

    def float(self) -> Any:
        return self.to(torch.float32)

    def contiguous(self) -> Any:
        return self if self.is_deferred else self.materialize().contiguous()

    @property
    def shape(self) -> torch.Size:
        hidden, weight, _ = self._layer
        return hidden.shape[:-1] + weight.shape[:1]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(f"logits have no attribute {name!r}")
        return getattr(self.materialize(), name)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.tanh and len(args) == 1 and not kwargs:
            return args[0].tanh()
        args, kwargs = map_nested(real, (args, kwargs or {}))
        return function(*args, **kwargs)


def real(value: Any) -> Any:
    return value.materialize() if isinstance(value, DeferredLogits) else value


def _slice_for_each_dim(index: Any, ndim: int) -> tuple[slice, ...] | None:
    """``index`` with its ellipsis written out, or None if it does more than slice."""
    parts = index if isinstance(index, tuple) else (index,)
    slices = tuple(part for part in parts if isinstance(part, slice))
    ellipses = [position for position, part in enumerate(parts) if part is Ellipsis]
    if len(slices) + len(ellipses[:1]) != len(parts) or len(slices) > ndim:
        return None
    split = ellipses[0] if ellipses else len(slices)
    return slices[:split] + (slice(None),) * (ndim - len(slices)) + slices[split:]


def _on_real_logits(name: str) -> Callable[..., Any]:
    def method(self: DeferredLogits, *args: Any) -> Any:
        return operator.methodcaller(name, *map(real, args))(self.materialize())

    return method


# Python looks operators up on the class, where `__getattr__` does not see them.
for _name in (
    *("add", "radd", "sub", "rsub", "rtruediv", "pow", "rpow", "matmul", "rmatmul", "neg", "abs"),
    *("eq", "ne", "lt", "le", "gt", "ge", "bool", "len", "iter", "setitem"),
):
    setattr(DeferredLogits, f"__{_name}__", _on_real_logits(f"__{_name}__"))
